"""Load a checkpoint with transformers and save it again, as the last step of any fine-tuning does.

Usage: python examples/resave.py MODEL FOLDER
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

model, folder = sys.argv[1:]
AutoModelForCausalLM.from_pretrained(model).save_pretrained(folder)
AutoTokenizer.from_pretrained(model).save_pretrained(folder)
