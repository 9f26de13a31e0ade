"""Each block of the candidate beside the reference's, both given the candidate's own input."""
