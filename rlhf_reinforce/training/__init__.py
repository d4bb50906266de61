"""What trainers are made of: the actor, the learner, the loop around their steps, and the set-up."""
