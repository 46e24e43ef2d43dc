from truetally.projector.leader import Leader


def recover_operations(leader: Leader) -> None:
    leader.check()
