"""The parts of a review that follow its timed rounds. Each is saved as it ends, so a kill loses only one."""

from forkctl.errors import InputError
from forkctl.measure.execute.lanes import Lane
from forkctl.runs.folder import RunFolder
from forkctl.studies.quality import check, sample
from forkctl.studies.review import operations
from forkctl.studies.review.record import Review


def complete(folder: RunFolder, lane: Lane, review: Review) -> Review:
    unscored = {
        cell.id for cell in folder.manifest.cells if not cell.skipped
    } - folder.read().divergences.keys()
    if unscored and "quality" not in review.skipped:
        try:
            check.check(folder, lane, sample.TextSample.read(None, sample.CONTEXT, sample.CHUNKS))
        except InputError as error:
            review = review.save(folder.path, quality_missing=error.message)
    with operations.prepared(folder, lane, review) as runner:
        if review.tests is None and "op-tests" not in review.skipped:
            review = review.save(folder.path, tests=runner.test())
        if review.times is None and "op-speed" not in review.skipped:
            review = review.save(folder.path, times=runner.time())
    return review
