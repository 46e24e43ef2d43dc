"""The commands that the review catalogue adds to `truetally`."""

# name: (its module here, its summary)
COMMANDS = {
    "bulk-update": ("updates", "Apply a bulk-update CSV."),
    "search": ("deletions", "Delete or restore a search."),
    "project": ("deletions", "Delete, restore or purge a project."),
    "question": ("deletions", "Delete a question and its answers."),
    "member": ("members", "List, add, change or deactivate a project's members."),
}
