"""What a person does to a model: edits, rules and teaching."""
