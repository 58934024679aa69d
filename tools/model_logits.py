"""Save a real model's logits for `portable-sampling bench --logits`: `python tools/model_logits.py FILE`."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 32
PROMPTS = (
    "Explain why the sky is blue.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists.",
    "What is 17 times 23? Show your work.",
    "Suggest a dinner that takes twenty minutes.",
    "Summarize the causes of the French Revolution.",
    "Write a poem about autumn.",
    "Draft an email that asks for a day off.",
)


def main(path: Path) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    drawing = {"do_sample": True, "temperature": 0.8, "min_new_tokens": STEPS, "max_new_tokens": STEPS}
    rows = torch.cat(model.generate(**inputs, **drawing, output_logits=True, return_dict_in_generate=True).logits)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(rows[torch.randperm(len(rows))].bfloat16(), path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
