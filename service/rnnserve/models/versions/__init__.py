"""A model's versions.

releases      uploads, rollbacks and deletions
history       which are kept, and where a rollback leads
writing       makes one current in the store, and drops spares to make room
loader        brings them into this worker's memory, and takes them out again
descriptions  what callers are told of them
"""
