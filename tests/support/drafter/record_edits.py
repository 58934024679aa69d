"""Record SmolLM2 editing code, as the token traces that the acceptance test replays: python record_edits.py FILE."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VERSION = 1
MAX_NEW_TOKENS = 224

STACK = """\
class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        if not self.items:
            raise IndexError("the stack is empty")
        return self.items.pop()

    def peek(self):
        if not self.items:
            raise IndexError("the stack is empty")
        return self.items[-1]
"""
WORDS = """\
def count_words(path):
    counts = {}
    with open(path) as file:
        for line in file:
            for word in line.lower().split():
                counts[word] = counts.get(word, 0) + 1
    return counts

def print_top(counts, limit):
    ranked = sorted(counts.items(), key=lambda pair: pair[1], reverse=True)
    for word, count in ranked[:limit]:
        print(word, count)
"""
SEARCH = """\
def search(values, target):
    low, high = 0, len(values) - 1
    while low <= high:
        middle = (low + high) // 2
        if values[middle] == target:
            return middle
        if values[middle] < target:
            low = middle + 1
        else:
            high = middle - 1
    return -1
"""
CART = """\
function total(cart) {
  let sum = 0;
  for (const item of cart.items) {
    sum += item.price * item.quantity;
  }
  if (cart.coupon) {
    sum -= cart.coupon.amount;
  }
  return Math.max(sum, 0);
}
"""
EDITS = ("Add a comment to each function", "Give the variables clearer names", "Add a check for invalid input")


def record():
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chats = [
        [{"role": "user", "content": f"{edit} in this code. Reply with the whole edited code.\n\n```\n{code}```"}]
        for edit in EDITS
        for code in (STACK, WORDS, SEARCH, CART)
    ]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    rows = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_NEW_TOKENS).tolist()
    width, stop, traces = inputs["input_ids"].shape[1], tokenizer.eos_token_id, []
    for row, length in zip(rows, inputs["attention_mask"].sum(1).tolist(), strict=True):
        output = row[width:]
        output = output[: output.index(stop) + 1] if stop in output else output
        traces.append({"prompt": row[width - length : width], "output": output})
    return {"version": VERSION, "model": MODEL, "traces": traces}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(record(), separators=(",", ":")) + "\n")
