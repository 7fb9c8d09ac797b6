"""Sending real verbs traffic over one link, in a child process of the agent."""
