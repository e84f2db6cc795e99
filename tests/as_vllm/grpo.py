"""Three steps of TRL's GRPO. Prints, for each, how far the engine's logprobs were from the trainer's."""

import json
import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

model, folder = sys.argv[1:]
prompts = [[{"role": "user", "content": f"Name {what}."}] for what in ("a colour", "a city", "an animal")]
config = GRPOConfig(
    output_dir=folder,
    use_vllm=True,
    vllm_mode="colocate",
    vllm_enable_sleep_mode=True,
    vllm_max_model_length=128,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    per_device_train_batch_size=4,
    num_generations=4,
    max_completion_length=12,
    temperature=0.8,
    learning_rate=1e-4,
    max_steps=3,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
trainer = GRPOTrainer(
    model,
    reward_funcs=lambda completions, **_: [float(len(one[0]["content"])) for one in completions],
    args=config,
    train_dataset=Dataset.from_dict({"prompt": prompts}),
)
trainer.train()
steps = trainer.state.log_history[:-1]
print(json.dumps([{"gap": step["sampling/sampling_logp_difference/max"], "grad": step["grad_norm"]} for step in steps]))
