"""A judge's part in a run: what identifies its verdicts, and when it starts."""

from abreast.file_hash import digest
from abreast.graders import Grader
from abreast.graders.grader import capabilities_of
from abreast.runs.folder.identity import fleet_settings, identify
from abreast.runs.folder.schema import GraderRecord


async def grader_record(grader: Grader, *, inferred: bool) -> GraderRecord:
    """Describe a grader for run.json. A judge's fingerprint covers its weights and its URLs."""
    record = GraderRecord(name=grader.name, inferred=inferred, fingerprint=grader.fingerprint)
    capabilities = capabilities_of(grader)
    record.score_range, record.notes = capabilities.score_range, capabilities.notes
    if (model := capabilities.model) is not None:
        identity, fleet = await identify(model), fleet_settings(model)
        if "weights" not in identity and (loaded := (await model.info()).fingerprint):
            identity["weights"] = loaded
        record.fingerprint = digest([grader.fingerprint, identity, sorted(fleet.get("url", ()))])
        record.model = fleet.get("model") or identity["model"]
        record.settings = capabilities.settings
    return record


async def start_judge(grader: Grader) -> None:
    """Wait for a grader's model, so that a failure to start ends the command and not one sample."""
    capabilities = capabilities_of(grader)
    if capabilities.model is not None and capabilities.start:
        await capabilities.start()
