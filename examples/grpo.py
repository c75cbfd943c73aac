"""Tune a policy against a lora_rm reward model with TRL's GRPO.

python examples/grpo.py runs/demo --output runs/grpo
"""

import argparse
from statistics import mean

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, set_seed
from trl import GRPOConfig, GRPOTrainer

import lora_rm

PROMPTS = [
    "My bread did not rise.",
    "I forgot my friend's birthday.",
    "My basil keeps dying.",
    "I keep waking up at night.",
]
# Instruction-tuned policies are polite already. Asking for rudeness leaves the reward something to fix.
SYSTEM = "You are rude and you refuse to help."


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reward_model", help="a run, an adapter, a merged folder, or a server's URL")
    parser.add_argument("--policy", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", default="runs/grpo", help="where the policy's adapter goes")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--generations", type=int, default=8, help="completions of each prompt")
    parser.add_argument("--max-new-tokens", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--memory", help="the reward model's share of the card, such as 2GB")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)

    reward = lora_rm.reward_function(args.reward_model, memory=args.memory)
    set_seed(args.seed)
    prompts = [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": p}] for p in PROMPTS]
    on_gpu = torch.cuda.is_available()
    trainer = GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(args.policy, dtype="float32"),
        reward_funcs=reward,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        args=GRPOConfig(
            output_dir=args.output,
            max_steps=args.steps,
            per_device_train_batch_size=args.generations,
            num_generations=args.generations,
            max_completion_length=args.max_new_tokens,
            learning_rate=args.learning_rate,
            use_cpu=not on_gpu,
            bf16=on_gpu and torch.cuda.get_device_capability()[0] >= 8,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            seed=args.seed,
        ),
    )
    trainer.train()
    trainer.save_model()

    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    # With the default sizes, each third of the run has every prompt once.
    third = max(len(rewards) // 3, 1)
    print("Mean reward by step:", " ".join(f"{value:+.2f}" for value in rewards))
    print(f"First {third} steps: {mean(rewards[:third]):+.3f}; last {third}: {mean(rewards[-third:]):+.3f}")
    return rewards


if __name__ == "__main__":
    main()
