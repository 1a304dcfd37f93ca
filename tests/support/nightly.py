"""A model whose step takes 0.2 s, however busy the machine is, unless FAULT plants a fault."""

MODEL = """
import os, time
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 32)
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))
        self.head = nn.Linear(32, 256)
        self.calls = 0

    def forward(self, tokens):
        fault = os.environ.get("FAULT")
        self.calls += 1
        stalls = fault == "stall" and self.calls % 5 == 0
        time.sleep(2.2 if stalls else 0.22 if fault == "slow" else 0.2)
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden) * (5 if fault == "wrong" else 1)

def build():
    return Model()
"""
