"""Fine-tune the model in a folder with transformers' `Trainer`, on whichever device it finds."""

import json
import sys
from pathlib import Path

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

folder, attention, precision = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
tokenizer = AutoTokenizer.from_pretrained(folder)
texts = json.loads((folder / "texts.json").read_text())
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention),
    TrainingArguments(
        output_dir=".",
        num_train_epochs=1,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        learning_rate=1e-3,
        bf16=precision == "bfloat16",
        logging_steps=1,
        report_to="none",
    ),
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[tokenizer(text) for text in texts],
)
trainer.train()
trainer.save_state()
