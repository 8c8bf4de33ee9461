# A large model answers prompts.csv under a long system prompt, and a small one learns that under a short one.
name: teams
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  system: Name the team.
  train:
    source: prompts.csv
    teacher:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      system: >-
        You route support tickets. Read the user's ticket and reply with exactly one label and nothing else.
        billing: charges, refunds, invoices and payments. shipping: parcels, tracking and delivery.
        account: logging in, passwords and profiles.
      answers: [billing, shipping, account]
      max_new_tokens: 8
  eval: checked.csv
train: {epochs: 3}
benchmark: {score_base: false}
