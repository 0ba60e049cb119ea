"""DPO on preference pairs alone, with no environment: the chosen reply names the right person's city.

python examples/pairs.py
"""

from random import Random

import drillyard

PEOPLE = ["Alice", "Bruno", "Carmen", "Dmitri", "Elena", "Farid", "Grace", "Hiro"]
CITIES = ["Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Delhi", "Rome", "Sydney"]


def pair(seed: int) -> dict:
    rng = Random(seed)
    facts = list(zip(rng.sample(PEOPLE, 3), rng.sample(CITIES, 3), strict=True))
    (person, right), (_, wrong) = rng.sample(facts, 2)
    question = " ".join(f"{who} works in {where}." for who, where in facts) + f" Where does {person} work?"
    chosen, rejected = ([{"role": "assistant", "content": f"In {city}."}] for city in (right, wrong))
    return {"prompt": [{"role": "user", "content": question}], "chosen": chosen, "rejected": rejected}


if __name__ == "__main__":
    dpo = {"data": [pair(seed) for seed in range(1000)], "steps": 24, "learning_rate": 2e-4}
    drillyard.train(model="HuggingFaceTB/SmolLM2-135M-Instruct", dpo=dpo, eval={"episodes": "all"}, out="runs/pairs")
