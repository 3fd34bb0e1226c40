"""An ordinary Transformers fine-tune, in which only the Trainer's import has been changed.

    python examples/transformers_trainer.py TEXT_FILE runs/tuned [MODEL] [STEPS]

Kill it anywhere, and the same command resumes. It ends with the best model in that folder.
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from milepost import read_text
from milepost.integrations.transformers import Trainer  # Was: from transformers import Trainer

CONTEXT = 64


def main(text: str, folder: str, model: str = "distilbert/distilgpt2", steps: str = "100") -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokens = tokenizer(read_text(text), return_tensors="pt", verbose=False).input_ids[0]
    blocks = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, CONTEXT)]
    held_out = min(32, max(1, len(blocks) // 10))
    args = TrainingArguments(
        folder,
        max_steps=int(steps),
        per_device_train_batch_size=4,
        logging_steps=0.05,
        eval_strategy="steps",
        eval_steps=0.2,
        save_steps=0.2,
        save_total_limit=2,
        load_best_model_at_end=True,
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(model),
        args,
        train_dataset=blocks[:-held_out],
        eval_dataset=blocks[-held_out:],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
