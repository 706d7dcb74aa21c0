name: fedbn
