"""Workers in processes or in Ray actors, and the supervisor that notices a dead or stuck one."""
