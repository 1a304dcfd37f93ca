# The three tasks on real data, small enough for a CPU. It checks what is learnt, not how fast.
# docs/figures.md has the results, and says where to get the files.
name: workloads
studies:
  perplexity:
    set:
      model: hf:openai-community/gpt2
      eval_data: data/wikitext-2/test-start.txt
      seq_len: 1024
      micro_batch: 1
      steps: 0
  pairs:
    set:
      model: hf:distilbert/distilgpt2
      task: qqp
      data: data/qqp/train.tsv
      eval_data: data/qqp/dev.tsv
      seq_len: 40
      micro_batch: 16
      epochs: 1
      lr: 1e-4
      schedule: cosine
      clip: 1
      zero_stage: 0
  masked:
    set:
      model: {arch: bert, layers: 2, hidden: 128, heads: 2, vocab: 4096}
      tokenizer: words
      data: data/wikitext-2/valid.txt
      eval_data: data/wikitext-2/test.txt
      micro_batch: 32
      epochs: 2
      schedule: one_cycle
