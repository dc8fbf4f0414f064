"""Language, vision and speech models, for csrc/families/language/.

`layers`, `recurrent`, `encoders`, `architectures`, `towers` and `ollama` say what conversion to GGUF does to each
parameter, in the types of `schema`. `renamings` says what transformers does to a checkpoint on loading.
"""
