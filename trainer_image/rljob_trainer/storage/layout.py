"""Names the groups of a run folder's files that a process may need in its working copy."""

import re
from pathlib import Path

# These folders count only once they are committed. Each has one small record beside its large files.
COMMITTED_FOLDER = re.compile(r"(checkpoints/step-\d+|from-jobs/[^/.][^/]*)/")
FOLDER_RECORDS = re.compile(COMMITTED_FOLDER.pattern + r"(state|stages)\.json")
# These files say what a run has done, and which model it ships.
RECORDS = re.compile(rf"(job|result|looks|sweep)\.json|(metrics|events)\.jsonl|{FOLDER_RECORDS.pattern}")
ANSWERS = re.compile(r"(samples|test)\.jsonl|validations/step-\d+\.jsonl|images/[0-9a-f]+\.webp")
CACHES = re.compile(r"(data-cache|tensorboard)/[^/.][^/]*|wandb/run-id")
# Every pod that loads a model needs the pins in job.json, and the copies of other jobs' models.
MODEL_INPUTS = re.compile(r"job\.json|from-jobs/[^/.][^/]*/.+")


def any_of(*patterns: re.Pattern[str]) -> re.Pattern[str]:
    return re.compile("|".join(pattern.pattern for pattern in patterns))


def named(*names: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, names)))


def under(run: Path, *folders: Path, names: str = ".+") -> re.Pattern[str]:
    """Returns the pattern for files under some folders of a run. `names` is a pattern for the paths within those."""
    return re.compile("|".join(f"{re.escape(folder.relative_to(run).as_posix())}/(?:{names})" for folder in folders))


HISTORY = any_of(RECORDS, ANSWERS)
WORKING_FILES = any_of(HISTORY, CACHES, MODEL_INPUTS)  # The leader holds these files in its working copy.
