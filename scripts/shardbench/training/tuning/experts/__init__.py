"""The stacked experts of transformers' families, fused around torch's grouped matmul.

A row is one token on its way through one expert. `routing` sorts the rows by expert, `grouped`
multiplies them, and `stack` is the experts' whole pass. `fusing` puts that in place of a model's
own if `trial` allows it, and `adapters` brings PEFT's LoRA along.
"""
