"""DeepSpeed's writer in a process of its own."""

from shardbench.specs.writers.stock import StockWriterSpec


class Decoupled(StockWriterSpec):
    name = "decoupled"
    deepspeed_type = "python"
    has_second_process = True


SPEC = Decoupled()
