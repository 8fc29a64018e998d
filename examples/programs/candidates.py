"""Three candidates in parallel, and then a choice among them."""

import json
import os
from typing import Any

import guiderail as sgl


@sgl.function
def slogan(s: Any, product: str) -> None:
    s += f"An advertising agency is writing a slogan for {product}.\n"
    forks = s.fork(3)
    for fork, tone in zip(forks, ("funny", "serious", "poetic"), strict=True):
        fork += f"A {tone} slogan:" + sgl.gen("slogan", regex="( [A-Za-z]{1,10}){3,7}[.!]")
    candidates = [fork["slogan"] for fork in forks]
    s["candidates"] = candidates
    s += "The candidates are:\n" + "\n".join(candidates) + "\nThe best one is:" + sgl.select("best", candidates)


sgl.set_default_backend(sgl.RuntimeEndpoint(os.environ.get("GUIDERAIL_URL", "http://127.0.0.1:8000")))
state = slogan.run(product="a desk lamp", temperature=0.7)
print(json.dumps({"candidates": state["candidates"], "best": state["best"]}))
