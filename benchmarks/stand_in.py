"""CPU time on the stand-in device, over that of the same code on the CPU.

The device changes some of the CPU's kernels too, so each side has a process of its own. They take
short turns, so that a busy moment hits both.
"""

import os
import subprocess
import sys
import time

import torch

import npu_sharding
from benchmarks.tables import table, timed
from devtools.processes import ROOT
from examples import transformer

VOCABULARY, HIDDEN, INNER, LAYERS, HEADS, KEY_HEADS = 1024, 256, 512, 4, 8, 4
BATCH, LENGTH = 2, 128
TURNS = 21


def training_step(model, device, logits_of):
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH)).to(device)
    optimizer = torch.optim.AdamW(model.to(device).parameters())

    def step():
        logits = logits_of(model, tokens)
        torch.nn.functional.cross_entropy(logits.flatten(0, -2), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def fused_llama(device):
    config = transformer.Config(VOCABULARY, HIDDEN, INNER, LAYERS, HEADS, KEY_HEADS)
    return training_step(
        transformer.Transformer(config), device, lambda model, tokens: model(tokens)
    )


def stock_llama(device):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
    )
    model = transformers.LlamaForCausalLM(config)
    return training_step(model, device, lambda model, tokens: model(tokens).logits)


def tiny(op):
    def make(device):
        x = torch.ones(4, 4, device=device)
        return lambda: op(x)

    return make


def in_place(device):
    x, y = torch.ones(4, 4, device=device), torch.ones(4, 4, device=device)
    return lambda: x.mul_(y)


#: For each case: a function of the device that returns the work, its repeats, and the target.
CASES = {
    "step of a Llama with the fused ops": (fused_llama, 1, 2),
    "step of transformers' Llama": (stock_llama, 1, 2),
    "x + x": (tiny(lambda x: x + x), 2000, 8),
    "x * 2": (tiny(lambda x: x * 2), 2000, 8),
    "x.exp()": (tiny(torch.exp), 2000, 8),
    "x @ x": (tiny(lambda x: x @ x), 2000, 8),
    "x.sum()": (tiny(torch.sum), 2000, 8),
    "x.mul_(x)": (tiny(lambda x: x.mul_(x)), 2000, 8),
    "x.mul_(y)": (in_place, 2000, 8),
    "x.t()": (tiny(torch.t), 2000, 8),
    "x.half()": (tiny(torch.Tensor.half), 2000, 8),
    "x.max(0)": (tiny(lambda x: x.max(0)), 2000, 8),
    "torch.cat([x, x])": (tiny(lambda x: torch.cat([x, x])), 2000, 8),
    "torch.zeros(4)": (tiny(lambda x: torch.zeros(4, device=x.device)), 2000, 8),
    "torch.empty_like(x)": (tiny(torch.empty_like), 2000, 8),
}


def serve(device):
    """For each case's name that comes in, print the seconds of one call."""
    torch.set_num_threads(1)
    if device == "cpu":
        npu_sharding.stand_in()  # beside the wheel, optimizers need it
    works = {name: make(device) for name, (make, _, _) in CASES.items()}
    for line in sys.stdin:
        work, repeats = works[line.strip()], CASES[line.strip()][1]
        start = time.process_time()
        for _ in range(repeats):
            work()
        print((time.process_time() - start) / repeats, flush=True)


def started(*command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def seconds(process, name):
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def ratios():
    """Yield each case's pair of times with the median ratio."""
    server = sys.executable, "-m", "benchmarks.stand_in"
    launcher = sys.executable, "-m", "npu_sharding", "run", "--"
    with started(*server, "cpu") as cpu, started(*launcher, *server, "npu") as npu:
        for name, (_, _, target) in CASES.items():
            pairs = [(seconds(cpu, name), seconds(npu, name)) for _ in range(TURNS)]
            pairs.sort(key=lambda pair: pair[1] / pair[0])
            yield name, *pairs[TURNS // 2], target


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(sys.argv[1])
    else:
        header = ["work", "CPU", "stand-in", "ratio", "target"]
        table("The stand-in device as A2, us", header, timed(ratios(), 1e-6))
