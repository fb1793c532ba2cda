model: distilbert/distilgpt2
seed: 0
steps: 50
batch_size: 4
length: 64
learning_rate: 5.0e-5

model_transforms:
  - _name: ddp # does nothing unless torchrun started the script
  - _name: compile
    compile_kwargs: {}
    activation_memory_budget: 1.0
