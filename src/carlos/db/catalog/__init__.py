"""All that must outlive a box: members' declarations, and the status that boxes write back."""
