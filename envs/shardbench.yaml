# For `snakemake --sdm conda`. It holds the dependencies; the code comes from the running workflow.
# The pins are those of constraints.txt.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - deepspeed==0.20.3
      - filetype==1.2.0
      - hjson==3.1.0
      - huggingface_hub==2.8.0
      - humanfriendly==10.1
      - Jinja2==3.1.6
      - matplotlib==3.11.2
      - ninja==1.13.2
      - numpy==2.4.6
      - nvidia-ml-py==13.620.70
      - packaging==25.0
      - pandas==3.1.2
      - psutil==7.2.2
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - PyYAML==6.0.5
      - rich==15.0.0
      - safetensors==0.8.0
      - seaborn==0.13.2
      - tensorboard==2.22.0
      - tokenizers==0.23.3
      - torch==2.13.0
      - transformers==5.27.1
      - wandb==0.32.0
      - xxhash==4.1.0
      - setuptools
