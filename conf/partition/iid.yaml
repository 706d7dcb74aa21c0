# Clients of equal size, with the same mix of labels.
name: iid
