"""What is being trained: a stage's model, optimizers and data, and the ways into a stage.

- `active` holds the stage. It has a `learner` for each task, which takes the steps, helped by
  `optimization`, `gradients` and `parallel`.
- `transitions` begins a stage, perhaps by a `warm_start`. `rebuilding` builds one for a resume, and
  `proof` rehearses that.
- `weight_averaging`, `plateaus`, `added_parameters` and `pretrained_modes` each add one feature.
"""
