"""Authorizes a node or a client, and writes the one directory that it needs."""

from nearfirst.enrolment.bundle import EnrolmentBundle

__all__ = ["EnrolmentBundle"]
