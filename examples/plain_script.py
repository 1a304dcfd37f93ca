"""A small training program in plain PyTorch, which knows nothing of shardbench.

torchrun --nproc-per-node 2 examples/plain_script.py --batch 8
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

VOCAB, LENGTH, PADDING = 256, 64, 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4, help="samples of a rank in a step")
    parser.add_argument("--width", type=int, default=64)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(
        nn.Embedding(VOCAB, args.width, padding_idx=PADDING),
        nn.Linear(args.width, args.width),
        nn.GELU(),
        nn.Linear(args.width, VOCAB),
    )
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.AdamW(model.parameters())

    for _ in range(100_000):
        ids = torch.randint(1, VOCAB, (args.batch, LENGTH + 1), device=device)
        ids[::2, LENGTH // 2 :] = PADDING  # every second sample is half as long
        logits = model(ids[:, :-1])
        loss = nn.functional.cross_entropy(logits.mT, ids[:, 1:], ignore_index=PADDING)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
