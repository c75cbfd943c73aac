"""The library's public names. `__init__.py` reads them from here."""

from . import losses as losses
from .batching.collators import PaddedCollator as PaddedCollator
from .batching.collators import TreeCollator as TreeCollator
from .batching.schedule import iterate_steps as iterate_steps
from .diagnostics.inspect import inspect as inspect
from .diagnostics.plan import plan as plan
from .diagnostics.review.review import review as review
from .errors import ConfigError as ConfigError
from .errors import DataError as DataError
from .errors import InputError as InputError
from .errors import LoraRMError as LoraRMError
from .errors import ModelError as ModelError
from .errors import TrainingError as TrainingError
from .errors import VerificationError as VerificationError
from .evaluation.evaluate import evaluate as evaluate
from .export.importing import import_model as import_model
from .export.merge import merge_adapters as merge_adapters
from .integrations.reward import reward_function as reward_function
from .labelling.label import label as label
from .model.freezing import freezing_policy as freezing_policy
from .model.reward_model import RewardModel as RewardModel
from .model.reward_model import unwrap as unwrap
from .records import Conversation as Conversation
from .scoring.score import score as score
from .scoring.scorer import Scorer as Scorer
from .scoring.scorer import load as load
from .training.events import Event as Event
from .training.run import Run as Run
from .training.run import load_data as load_data
from .training.run import train as train

__version__: str
