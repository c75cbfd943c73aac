"""Train reward models on one consumer GPU."""

import warnings

import lazy_loader

__version__ = "0.2.0"

# Each name in __init__.pyi is imported on first use, so that `import lora_rm` loads no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# In a notebook without ipywidgets, importing transformers warns of this. Our progress needs no widgets.
warnings.filterwarnings("ignore", "IProgress not found")
