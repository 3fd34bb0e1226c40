"""The script of `fixtures/transformers_1`, which was killed just before its sixth step."""

import torch
import transformers

from milepost.integrations.transformers import Trainer

TOKEN = "made-up-token-1234"


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.config = transformers.PretrainedConfig(hf_token=TOKEN)
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x, labels):
        return {"loss": (self.weight * x - labels).square().mean()}


def build(folder, callbacks=()):
    rows = [{"x": float(x), "labels": 3.0 * x} for x in range(1, 9)]
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=2,
        max_steps=10,
        learning_rate=0.3,
        eval_strategy="steps",
        eval_steps=1,
        save_steps=1,
        save_total_limit=2,
        load_best_model_at_end=True,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    # Its best weight is an early one, so that the best checkpoint isn't among the newest.
    held_out = [{"x": 1.0, "labels": 0.55}]
    return Trainer(
        Line(), arguments, train_dataset=rows, eval_dataset=held_out, callbacks=list(callbacks)
    )
