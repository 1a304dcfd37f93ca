"""One run: all that a job needs to know, and the id that names its folder."""

from functools import cached_property

from pydantic import BaseModel, ConfigDict

from shardbench.data.corpus import Corpus
from shardbench.runs.catalog import DEFAULTS, SETTINGS, AllSettings
from shardbench.runs.program import Program
from shardbench.runs.support import why_unsupported
from shardbench.settings.common import DERIVED, Settings
from shardbench.settings.declaration import SPEED_JOBS, Job
from shardbench.specs.engines import ENGINES
from shardbench.system.files import digest_value


class Run(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    job: Job
    repeat: int
    settings: AllSettings
    corpus: Corpus | None
    """None for a job that reads no data."""
    eval_corpus: Corpus | None = None
    program: Program | None = None

    @property
    def corpora(self) -> list[Corpus]:
        """The corpora whose tokens the run reads."""
        return [corpus for corpus in (self.corpus, self.eval_corpus) if corpus]

    @property
    def packs_records(self) -> bool:
        """Whether a sample is to hold several records, if the model can keep them apart."""
        return self.settings.batching == "packed" and any(own.has_records for own in self.corpora)

    @cached_property
    def id(self) -> str:
        """A digest of what is measured. Defaults are left out, so a new setting changes no id."""
        settings = {}
        for name, value in _changed(self.settings, DEFAULTS).items():
            if name in DERIVED:  # the others follow from what is in the id already
                is_in_id = name == "largest_micro_batch"
            else:
                declared = SETTINGS[name].setting
                is_in_id = declared.in_id and self.job not in declared.unmeasured_in
            if is_in_id:
                settings[name] = value
        shape = self.settings.model
        identity = {
            "job": self.job,
            "repeat": self.repeat,
            "settings": settings,
            "model": shape.hf.digest if shape.hf else _changed(shape, DEFAULTS.model),
            "data": self.corpus and self.corpus.identity,
        }
        if self.program:
            identity["script"] = self.program.digest
        if self.eval_corpus:
            identity["eval_data"] = self.eval_corpus.identity
        if shape.hf and shape.hf.revision and "@" in shape.hf.source:  # pinned, by any name
            identity["revision"] = shape.hf.revision
        # A correction gives the runs that it changes new ids, so that no old result is reused.
        if self.settings.has_split_dropout:  # each rank draws its own masks for its heads
            identity["dropout"] = "split"
        if shape.hf and shape.hf.is_balanced and self.corpus:  # with the balancing loss
            identity["experts"] = "balanced"
        if shape.hf and shape.hf.family == "phimoe" and self.corpus:  # with its own threshold
            identity["routing"] = "as configured"
        return digest_value(identity)

    @property
    def unsupported(self) -> str | None:
        """Why it cannot run on any machine, if so."""
        return why_unsupported(self.job, self.settings)

    @property
    def times_storage(self) -> bool:
        """Whether it times a disk, or makes periodic saves that would disturb a run that does."""
        settings, only_trains = self.settings, self.job in (*SPEED_JOBS, "rehearsal")
        return not only_trains or settings.uses_nvme or bool(settings.checkpoint_every)

    @property
    def as_launched(self) -> Settings:
        """Its settings, with the nodes and the ranks that really start."""
        if self.job != "rehearsal":
            return self.settings
        return self.settings.model_copy(update={"nodes": 1, "ranks_per_node": 1})

    @property
    def can_restart(self) -> bool:
        """Whether it can go on from a save. Any other run starts again from its first step."""
        return self.job == "train" and ENGINES[self.settings.engine].can_restart(self.settings)


def _changed(values: BaseModel, defaults: BaseModel) -> dict[str, object]:
    """The fields that differ from their defaults."""
    return {name: value for name, value in vars(values).items() if value != vars(defaults)[name]}
