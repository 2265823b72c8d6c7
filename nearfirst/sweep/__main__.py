"""A worker process of a sweep."""

from nearfirst.sweep.worker import run_worker

run_worker()
