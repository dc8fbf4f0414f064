"""Running a language model with llama.cpp: rounding that sees its inputs, and measuring what a merge kept."""
