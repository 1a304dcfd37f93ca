"""One small fine-tuning under each framework: frameworks.py <name>.

A step has two micro-batches, each of a record of 5 tokens and one of 9.
"""

import sys
from pathlib import Path

import torch

NAME = sys.argv[1]
RECORDS = [{"input_ids": list(range(3, 3 + length))} for length in (5, 9) * 100]


def collated(records):
    rows = [torch.tensor(record["input_ids"]) for record in records]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=1)
    labels = ids.masked_fill(ids == 1, -100)
    return {"input_ids": ids, "attention_mask": (ids != 1).long(), "labels": labels}


LOADER = torch.utils.data.DataLoader(RECORDS, batch_size=2, collate_fn=collated)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(20, 8), torch.nn.Linear(8, 20)

    def forward(self, input_ids, attention_mask, labels):
        return torch.nn.functional.cross_entropy(self.head(self.table(input_ids)).mT, labels)


def llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


TRAINING = {
    "output_dir": "trainer",
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "train_sampling_strategy": "sequential",
    "gradient_checkpointing": True,
    "disable_tqdm": True,
    "report_to": [],
}


def trainer():
    import transformers

    arguments = transformers.TrainingArguments(eval_strategy="steps", eval_steps=2, **TRAINING)
    data = {"train_dataset": RECORDS, "eval_dataset": RECORDS[:3], "data_collator": collated}
    transformers.Trainer(llama(), arguments, **data).train()


def our_trainer_under_fsdp2():
    import transformers

    from support import sharded_trainer

    arguments = transformers.TrainingArguments(**TRAINING | sharded_trainer.on_cpus({"version": 2}))
    sharded_trainer.OURS(llama(), arguments, train_dataset=RECORDS, data_collator=collated).train()


def trl_with_our_trainer():
    import datasets
    import tokenizers
    import transformers
    import trl

    from shardbench.trainer import Trainer

    class Both(Trainer, trl.SFTTrainer):
        pass

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "_": 1, ".": 2}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="_", eos_token="."
    )
    model, widths = llama(), Path("widths.txt").open("w", buffering=1)  # noqa: SIM115
    stock = torch.nn.functional.silu

    def noting(hidden, **options):  # a hook, or another `forward`, would keep the padding
        print(hidden.shape[:-1].numel(), file=widths)
        return stock(hidden, **options)

    torch.nn.functional.silu = noting
    Both(
        model=model,
        args=trl.SFTConfig(bf16=False, **TRAINING),
        train_dataset=datasets.Dataset.from_list(RECORDS),
        processing_class=tokenizer,
    ).train()


def deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}  # a minute to build
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    model = Model()
    config = {
        "fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1},
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        # Its optimizer then steps for each sub-group.
        "zero_optimization": {"stage": 3, "sub_group_size": 100},
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in LOADER:
        engine.backward(engine(**batch))
        engine.step()
        Path("skipped.txt").write_text(str(engine.skipped_steps))


def tuned_on_an_untested_version():
    """Its self-check trains a toy first, and it tries the optimizer out."""
    import deepspeed

    from shardbench import tuned
    from shardbench.training import versions

    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    versions.TESTED["torch"] = ()
    model = llama()
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
    config["zero_optimization"] = {"stage": 3}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = tuned.initialize(model=model, optimizer=optimizer, config=config)
    for batch in LOADER:
        engine.backward(engine(**batch).loss)
        engine.step()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"accumulate_grad_batches": 2, "strategy": "ddp", "devices": 1, "max_epochs": 1}
    lightning.Trainer(use_distributed_sampler=False, **options, **quiet).fit(Module(), LOADER)


def tensor_parallel():
    from torch.distributed.tensor import Replicate, init_device_mesh, parallel

    model, style = Model(), parallel.ColwiseParallel(output_layouts=Replicate())
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), {"head": style})
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    for number, batch in enumerate(LOADER):
        model(**batch).backward()
        if number % 2:
            optimizer.step()


globals()[NAME]()
