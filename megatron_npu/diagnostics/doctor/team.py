"""Merge the findings of the doctor's ranks."""

import dataclasses
import datetime
import json
import os
import sys
from collections.abc import Sequence

import torch.distributed as dist

from megatron_npu.diagnostics.doctor.findings import SEVERITY, Finding

COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=120)
# A rank may wait this long for one that is stuck in a collective.
_STORE_TIMEOUT = 2 * COLLECTIVE_TIMEOUT


class Team:
    """This process's view of all ranks.

    They talk through torchrun's store, because the collectives may be what is broken.
    """

    def __init__(self) -> None:
        self.store: dist.Store = dist.HashStore()
        self.rank, self.size, self._round = 0, 1, 0
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            self.store, self.rank, self.size = next(dist.rendezvous("env://"))
            self.store.set_timeout(_STORE_TIMEOUT)

    def __enter__(self) -> "Team":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:  # torchrun ends all ranks once one fails: let rank 0 report first
            self.merge(Finding("end", "ok", ""))

    def merge(self, own: Finding, *, must_agree: bool = False) -> Finding:
        """Return the worst of all ranks' findings for one check, and name the ranks that have it.

        Every rank must call this, in the same order. With `must_agree`, details that differ between
        ranks are a warning.
        """
        if own.status == "fail" and self.size > 1:  # at once, as the others may wait for this rank
            print(f"Rank {self.rank} fails {own.name}: {own.detail}", file=sys.stderr, flush=True)
        self._round += 1
        self.store.set(f"doctor/{self._round}/{self.rank}", json.dumps(dataclasses.asdict(own)))
        findings = [self._finding_of(rank, own.name) for rank in range(self.size)]
        worst = max(findings, key=lambda finding: SEVERITY.index(finding.status))
        ranks = [rank for rank, finding in enumerate(findings) if finding.status == worst.status]
        others = {finding.detail for finding in findings} - {worst.detail}
        if len(ranks) < self.size:
            worst.detail = f"{_listed(ranks)}: {worst.detail}"
        elif must_agree and others:
            worst.detail += f"; on other ranks {' or '.join(sorted(others))}"
            if worst.status == "ok":
                worst.status, worst.remedy = "warn", "Set every node up alike."
        return worst

    def _finding_of(self, rank: int, name: str) -> Finding:
        try:
            return Finding(**json.loads(self.store.get(f"doctor/{self._round}/{rank}")))
        except dist.DistError:
            self.store.set_timeout(datetime.timedelta(seconds=1))  # it will not answer later either
            return Finding(
                name, "fail", "no answer", "Run the doctor on that rank's machine alone."
            )


def _listed(ranks: Sequence[int]) -> str:
    return f"on rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"
