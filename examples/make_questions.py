"""Generates questions.jsonl: where a thing is, or what is in a place."""

import json
import random
from pathlib import Path

THINGS = ["kettle", "map", "lamp", "rope", "clock", "ladder", "violin", "hammer", "blanket", "camera", "saddle", "key"]
PLACES = ["attic", "barn", "cellar", "garage", "garden", "kitchen", "library", "office", "shed", "tower"]

draw, lines = random.Random(0), {}
while len(lines) < 400:
    count = draw.randint(2, 4)
    facts = list(zip(draw.sample(THINGS, count), draw.sample(PLACES, count), strict=True))
    thing, place = draw.choice(facts)
    question, answer = draw.choice([(f"Where is the {thing}?", f"in the {place}"), (f"What is in the {place}?", thing)])
    question = " ".join([*(f"The {thing} is in the {place}." for thing, place in facts), question])
    lines[question] = json.dumps({"question": question, "answer": answer}) + "\n"
Path(__file__).with_name("questions.jsonl").write_text("".join(lines.values()))
