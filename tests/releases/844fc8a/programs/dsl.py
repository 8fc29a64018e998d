"""Programs of many calls, with every option of `gen`."""

import os

import guiderail as sgl

OPTIONS = {
    **{"min_tokens": 0, "stop": ["\n"], "stop_token_ids": [1], "ignore_eos": False, "seed": 1, "cache_salt": "a"},
    **{"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "on_budget": "close", "schema_in_prompt": True},
    **{"frequency_penalty": 0.1, "presence_penalty": 0.1, "repetition_penalty": 1.1, "task_kind": "extract"},
    **{"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1, "return_text_in_logprobs": True},
}


@sgl.function
def chat(s, product):
    s += sgl.system("Be brief.")
    with s.user():
        s += f"Describe {product}."
    forks = s.fork(2)
    forks += lambda index: sgl.assistant(sgl.gen("word", regex=f"w{index}"))
    forks.join()
    s += sgl.assistant("It is " + sgl.select("best", s["word"][:1]))
    return len(forks)


@sgl.function
def text(s, number):
    s += "A:" + sgl.gen("json", 20, json_schema={"const": number}, **OPTIONS)
    s += sgl.gen("lark", grammar='start: "x"', max_new_tokens=5, min_new_tokens=0)
    s += sgl.gen("score", registry="score/1")
    forks = s.fork(2)
    forks[0] += "!"
    forks += ["a", sgl.gen("choice", choices=["b"])]
    forks.join("concate_and_append")


@sgl.function
def relaxed(s):
    schema = {"properties": {"a": {"type": "null"}}, "required": ["a"], "type": "object", "additionalProperties": False}
    s += "A:" + sgl.gen("json", 30, json_schema=schema, relaxed_fields=["a"], tail="text")


backend = sgl.RuntimeEndpoint(os.environ["GUIDERAIL_URL"])
sgl.set_default_backend(backend)
backend.flush_cache()
state = chat.run(product="a lamp", temperature=0.7)
print(isinstance(state, sgl.State), state["word"], state["best"], state.ret_value, state.error(), "none" in state)
print(state.messages(), state.text(), len(state.get_meta_info("best")["normalized_prompt_logprobs"]))
print([one.text() for one in text.run_batch([{"number": 1}, (2,)], num_threads=2, progress_bar=False)])
print(
    "".join(text.run(3, backend=backend, stream=True).text_iter("json")),
    text(4).get_meta_info("json")["prompt_tokens"] > 2,
)
print("".join(relaxed.run()["json"].split())[:10])
