"""What a plan is made of. Threads run steps on chunks of samples; those in `batch` run on finished batches."""
