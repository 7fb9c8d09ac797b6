"""A run's lighthouse: torchft's protocol, with the supervisor's word on who is a member.

torchft's own can neither drop a replica before its heartbeat expires, nor begin at a quorum id.
"""
