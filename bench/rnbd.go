package main

var ourRNBD = target{ourServer("rnbd", inMemory), "rnbd://%s/disk"}

func init() {
	againstNVMe := func(name, title string, w work) comparison {
		return comparison{name: "rnbd/" + name, title: title, unit: perSecond, goal: 0.9,
			ours: ourRNBD.under(w), peers: []contender{ourNVMeRDMA.under(w).called("our NVMe/RDMA")}}
	}
	register(
		againstNVMe("read", "software provider, 4 KiB reads, depth 128", deepReads),
		againstNVMe("write", "software provider, 4 KiB writes, depth 128", deepWrites),
		comparison{name: "rnbd/poll-queue", title: "a poll queue, depth 1", unit: median, also: []string{tail}, lower: true, goal: 2,
			ours: ourRNBD.under(singleReads), peers: []contender{ourRNBD.under(sleepingReads).called("a queue that sleeps")}},
	)
}
