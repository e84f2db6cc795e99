"""Drives a ModelRunner without the engine, and asks transformers for the right answer."""

import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from core_engine.config.args import EngineArgs
from core_engine.config.setup import ModelSetup
from core_engine.contracts.step import Draw, DrawSettings, Scoring, Step
from core_engine.contracts.worker import DeviceSpec, Worker
from core_engine.registry.description import describe_model
from core_engine.runner.runner import ModelRunner
from core_engine_builtin.reference.attention import ReferenceAttention
from core_engine_builtin.reference.kernels import ReferenceKernels
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

BLOCK_SIZE = 4
TABLE_WIDTH = 16
NUM_BLOCKS = 512
TOKENS = [0, *np.random.default_rng(0).integers(2, 300, 22).tolist()]


class PlainWorker(Worker):
    def device(self):
        return "cpu"

    def cache_budget(self, *, worst_case):
        worst_case()
        return 1 << 20


class Driver:
    """Sequence number i owns fixed blocks in each cache group."""

    def __init__(
        self, folder, *, worker=None, attention=ReferenceAttention, kernels=ReferenceKernels, method=None, **options
    ):
        worker = worker or PlainWorker(spec=DeviceSpec(dtype="float32"))
        settled = {"max_tokens": 32, "max_sequences": 8, "activation_dtype": "float32"}
        settled = {name: options.pop(name, default) for name, default in settled.items()}
        kernel_features = options.pop("kernel_features", frozenset())
        args = EngineArgs(model=str(folder), tensor_parallel_size=worker.spec.world_size, **options)
        self.setup = ModelSetup(
            model=describe_model(args),
            block_size=BLOCK_SIZE,
            max_model_len=BLOCK_SIZE * TABLE_WIDTH,
            world_size=worker.spec.world_size,
            quantize_head=args.quantize_head,
            enforce_eager=args.enforce_eager,
            **settled,
        )
        self.runner = ModelRunner(
            setup=self.setup,
            worker=worker,
            attention=attention,
            kernels=kernels,
            quantization=method,
            kernel_features=kernel_features,
        )
        self.cost = self.runner.load(show_progress=False)
        self.runner.allocate(num_blocks=[NUM_BLOCKS] * len(self.runner.bytes_per_block()))

    def step(self, *chunks):
        """Each chunk is (sequence number, first position, tokens), and draws greedily from its last row."""
        groups = len(self.setup.model.cache_groups)
        starts = np.cumsum([0, *(len(tokens) for _, _, tokens in chunks)], dtype=np.int32)
        blocks = np.arange(1, NUM_BLOCKS + 1, dtype=np.int32).reshape(-1, TABLE_WIDTH)
        return Step(
            token_ids=np.array([token for _, _, tokens in chunks for token in tokens], dtype=np.int32),
            positions=np.array([at + i for _, at, tokens in chunks for i in range(len(tokens))], dtype=np.int32),
            query_starts=starts,
            sequence_lengths=np.array([at + len(tokens) for _, at, tokens in chunks], dtype=np.int32),
            block_tables=tuple(blocks[[chunk[0] * groups + group for chunk in chunks]] for group in range(groups)),
            state_slots=np.array([1 + chunk[0] for chunk in chunks], np.int32) if self.setup.model.has_state else None,
            draws=[Draw(row=int(end) - 1, settings=DrawSettings(num_logprobs=2)) for end in starts[1:]],
        )

    def run(self, step):
        self.runner.launch(step=step)
        return self.runner.finish()

    def logprobs(self, tokens=TOKENS):
        """[tokens, vocabulary], computed in chunks and then token by token, behind another sequence."""
        vocab_size, rows = self.setup.model.vocab_size, []
        cuts = [0, 9, len(tokens) - 2, len(tokens) - 1, len(tokens)]
        for number, (start, stop) in enumerate(pairwise(cuts)):
            step = self.step((1, number, [7 + number]), (0, start, tokens[start:stop]))
            scoring = Scoring(first_row=1, targets=step.token_ids[1:], num_logprobs=vocab_size)
            for scores in self.run(replace(step, scorings=[scoring])).scored[0]:
                rows.append([score.logprob for score in sorted(scores.top)])
        return torch.tensor(rows)


def expected_logprobs(folder, tokens=TOKENS, **options):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **plain, **options)
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def edit_tensors(folder, edit):
    """`edit` changes the dictionary of tensors in place."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
