# Model-written phrasings for the starter data. The two splits share no phrasing and no opening.
system: "Route the ticket. Reply with one word: billing, delivery, returns, account, bug or sales."
openings:
  train: ["", "", "", "Hi.", "Hello,", "Quick one:", "Please help!"]
  held_out: ["", "", "Good morning.", "Sorry to bother you."]
slots:
  item: [lamp, jacket, kettle, backpack, keyboard, rug, monitor, blender]
  day: [Monday, Tuesday, Friday, Saturday]
  amount: [$12, $49, $80, $135]
  count: [30, 75, 200, 500]
  page: [search, basket, settings, reviews]
queues:
  billing:
    train:
      - I was charged twice for the {item}.
      - There is a {amount} charge on my card that I don't recognise.
      - Can you send me the invoice for last month?
      - My payment was declined but the money left my bank.
      - The tax on my receipt looks wrong.
      - Why did my monthly fee go up to {amount}?
      - I need to pay with a different credit card.
      - You billed me after I cancelled.
      - The invoice needs our VAT number on it.
      - My statement shows {amount} more than the total at checkout.
      - When will my next payment be taken?
      - The coupon was not deducted from my bill.
    held_out:
      - You took {amount} from my card two times on {day}.
      - Our accountant is asking for a copy of the March invoice.
      - What is this extra fee on my latest bill?
      - The receipt says {amount}, but my bank was charged more.
      - Could I switch my payments to direct debit?
      - I think I have been overcharged.
  delivery:
    train:
      - My {item} still hasn't arrived.
      - Where is my parcel? It was due on {day}.
      - The tracking number shows no updates.
      - The courier left my package at the wrong house.
      - Can you ship the {item} to my office instead?
      - It says delivered, but there is nothing at my door.
      - When will my order be dispatched?
      - My shipment is stuck at customs.
      - I missed the driver on {day}. Can he come again?
      - How long does shipping to Norway take?
      - Only one of my two boxes turned up.
      - I have been waiting three weeks for the {item}.
    held_out:
      - No sign of the {item} I ordered ten days ago.
      - Tracking has said "in transit" since {day}.
      - Could the courier drop it with my neighbour?
      - Has my package left the warehouse yet?
      - The parcel went to my old flat.
      - Will the {item} get here before {day}?
  returns:
    train:
      - I want to send the {item} back.
      - The {item} is the wrong size. Can I exchange it?
      - How do I get a return label?
      - I changed my mind about the {item} and want a refund.
      - The {item} came cracked and I would like a replacement.
      - Can I return something without the original box?
      - You sent the wrong colour. Please swap it.
      - The {item} stopped working after a week. I want my money back.
      - How many days do I have to return a gift?
      - I don't like the {item}. Will you take it back?
      - Can I bring an unwanted {item} back to a shop?
      - The {item} is faulty, please replace it.
    held_out:
      - This {item} is not what I expected, so how do I give it back?
      - I'd like to swap my {item} for a bigger one.
      - Is it too late to return an order from last month?
      - My new {item} is scratched. Refund it, please.
      - Where do I post items that I no longer want?
      - Could you exchange a defective {item}?
  account:
    train:
      - I forgot my password.
      - I can't log in since {day}.
      - Please change the email address on my profile.
      - How do I delete my account and my data?
      - Someone else has signed in as me.
      - I lost the phone with my two-factor codes.
      - My account is locked after too many attempts.
      - Can I change my username?
      - The password reset email never comes.
      - I have two profiles and want to merge them.
      - How do I update my phone number?
      - I think my login was stolen.
    held_out:
      - I don't remember which email I signed up with.
      - It keeps telling me that my password is incorrect.
      - Close my profile for good, please.
      - I got a new phone and can't get my sign-in code.
      - I believe a stranger has hacked my account.
      - My surname has changed. Where do I edit it?
  bug:
    train:
      - The app crashes when I open the {page} page.
      - I get error 500 on the {page} page.
      - The {page} button does nothing when I click it.
      - Pictures don't load on your website.
      - The site freezes in Safari.
      - Since the update, the app shows a blank screen.
      - The {page} page keeps reloading forever.
      - Text overlaps on my tablet and I can't read it.
      - The filter shows the wrong results.
      - Your website has been very slow since {day}.
      - The link to the {page} page is broken.
      - Dark mode makes the menu disappear.
    held_out:
      - Your Android app closes by itself right after it starts.
      - All I see under {page} is a spinning wheel.
      - An error message pops up whenever I scroll.
      - The layout is garbled in Firefox.
      - Tapping on {page} gives a white page.
      - The sort menu on the site is unresponsive.
  sales:
    train:
      - Do you offer a discount for {count} units?
      - We would like a quote for our company.
      - What does the enterprise plan include?
      - Can we book a demo on {day}?
      - We are interested in becoming a reseller.
      - Do you have wholesale prices for the {item}?
      - I am buying for a school of {count} pupils.
      - Which plan suits a team of {count}?
      - Is there special pricing for charities?
      - We want to place a bulk order.
      - Who can I talk to about a partnership?
      - Could you send your catalogue for business customers?
    held_out:
      - How much would {count} of the {item} cost for our hotel chain?
      - Our firm is comparing suppliers and wants an offer from you.
      - Could someone present your products to our purchasing team?
      - I own a shop and would like to stock your range.
      - Are there volume deals for large customers?
      - We are thinking of buying licences for {count} staff.
