"""Every limit and interval, in one model. Each can be set as TRUETALLY_<NAME>."""

import os
from functools import lru_cache
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt
from pydantic_settings import BaseSettings, SettingsConfigDict

KIB = 1 << 10
MIB = 1 << 20


class Config(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TRUETALLY_", frozen=True)

    prefix: str | None = Field(default=None, pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,79}$")
    writers: Literal["any", "declared"] = "any"

    # Reads
    max_selections: PositiveInt = 100
    max_selection_bytes: PositiveInt = 64 * KIB
    max_response_bytes: PositiveInt = 16 * MIB
    catch_up_seconds: PositiveFloat = 1.0
    read_retry_seconds: PositiveFloat = 15.0
    max_buffer_bytes: PositiveInt = 64 * MIB
    max_cache_bytes: PositiveInt = 256 * MIB
    cache_check_seconds: PositiveFloat = 10.0
    max_live_calculations: PositiveInt = 2
    max_pending_entries: PositiveInt = 1_000

    # Writes
    transaction_retry_seconds: PositiveFloat = 60.0
    max_entry_moves: PositiveInt = 500
    max_entry_rows: PositiveInt = 100
    max_entry_bytes: PositiveInt = 256 * KIB
    receipt_days: PositiveFloat = 90
    max_receipts: PositiveInt = 100_000
    min_receipt_seconds: float = Field(default=600, ge=0)

    # Projector
    lease_seconds: PositiveFloat = 10.0
    heartbeat_seconds: PositiveFloat = 10.0
    health_seconds: PositiveFloat = 30.0
    max_fold_events: PositiveInt = 200_000
    max_fold_bytes: PositiveInt = 128 * MIB
    max_fold_rows: PositiveInt = 20_000
    min_skip_events: PositiveInt = 10_000
    max_recount_documents: PositiveInt = 250_000
    max_row_buckets: PositiveInt = 50_000
    max_row_bytes: PositiveInt = 8 * MIB
    audit_hours: PositiveFloat = 24.0
    retention_seconds: PositiveFloat = 300.0
    backfill_tenants: PositiveInt = 500
    backfills_per_second: PositiveFloat = 20.0

    # Fenced operations
    operation_lease_seconds: PositiveFloat = 30.0
    fence_seconds: PositiveFloat = 3600.0
    sweep: bool = True
    sweep_seconds: PositiveFloat = 60.0
    batch_documents: PositiveInt = 2_000
    batch_bytes: PositiveInt = 4 * MIB

    # History
    max_checkpoints: PositiveInt = 256
    max_checkpoint_bytes: PositiveInt = 64 * MIB
    max_history_limit: PositiveInt = 50
    max_history_blocks: PositiveInt = 1_000
    checkpoint_sweep_seconds: PositiveFloat = 60.0

    # Sidecar
    max_body_bytes: PositiveInt = 128 * KIB
    max_subscribers: PositiveInt = 10_000


def default_config() -> Config:
    """`Config()`, which takes a millisecond, made once for each state of the environment."""
    names = [name for name in os.environ if name.upper().startswith("TRUETALLY_")]
    return _config_for(tuple((name, os.environ.get(name)) for name in names))


@lru_cache(maxsize=1)
def _config_for(_variables: object) -> Config:
    return Config()
