"""core-engine with its defaults but without speculation, through its public API."""

from core_engine import LLM, SamplingParams

from benchmarks.compare.engines import Generate, Tokens


def load(path: str) -> Generate:
    llm = LLM(path, max_model_len=4096, prompt_lookup_tokens=0)

    def generate(prompts: Tokens, new_tokens: int) -> Tokens:
        params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return generate
