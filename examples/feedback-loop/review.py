"""Asks the server each question in traffic.jsonl, and approves or corrects its answer, as a reviewer would.

python review.py [URL]      # needs `pip install openai`
"""

import json
import sys
from pathlib import Path

from openai import OpenAI

NEW_TEAM = "returns"  # the server refuses any other answer that is not a label of the model's

client = OpenAI(base_url=sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000/v1", api_key="none")
rows = [json.loads(line) for line in Path(__file__).with_name("traffic.jsonl").read_text().splitlines()]
right = 0
for row in rows:
    reply = client.chat.completions.create(model="help-desk", messages=[{"role": "user", "content": row["prompt"]}])
    answer = reply.choices[0].message.content
    feedback = {"id": reply.id, "new_label": row["response"] == NEW_TEAM}
    if answer == row["response"]:
        right += 1
        feedback["good"] = True
    else:
        print(f"{row['prompt']} {answer!r}, corrected to {row['response']!r}")
        feedback["correction"] = row["response"]
    client.post("/feedback", body=feedback, cast_to=object)
print(f"{reply.model} got {right} of {len(rows)} right.")
