from truetally.projector.leader import Leader


def request_checkpoint(leader: Leader, tenant: str, trigger: str) -> None:
    leader.check()
