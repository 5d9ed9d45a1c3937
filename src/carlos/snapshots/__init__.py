"""The snapshot format, and all slow work on data. It blocks, so the box runs it in helpers."""

from carlos.snapshots import marker
from carlos.snapshots.capture import Order, capture, holds_the_same
from carlos.snapshots.examine import Difference, compare, examine, settle
from carlos.snapshots.exchange import (
    accept,
    copy_tree,
    copy_with_databases_of,
    export_database,
    export_directory,
)
from carlos.snapshots.manifest import MANIFEST
from carlos.snapshots.replicas import (
    erase_replicas,
    newest_replica,
    restore_latest,
)
from carlos.snapshots.restore import Restored, rehearse, restore, restore_newest, verify
from carlos.snapshots.series import Series, series_below
from carlos.snapshots.transfer import mend_manifest, mirror, thin, upload
from carlos.snapshots.tree import Survey, survey

__all__ = [
    "MANIFEST",
    "Difference",
    "Order",
    "Restored",
    "Series",
    "Survey",
    "accept",
    "capture",
    "compare",
    "copy_tree",
    "copy_with_databases_of",
    "erase_replicas",
    "examine",
    "export_database",
    "export_directory",
    "holds_the_same",
    "marker",
    "mend_manifest",
    "mirror",
    "newest_replica",
    "rehearse",
    "restore",
    "restore_latest",
    "restore_newest",
    "series_below",
    "settle",
    "survey",
    "thin",
    "upload",
    "verify",
]
