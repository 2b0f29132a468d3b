// Command bench measures Millrace beside its peers and the floor. Start it with make bench.
//
// A comparison runs its contenders back to back for several rounds, and reports the median of each round's
// ratio, since a shared machine's speed drifts. Each file registers the comparisons of one subject.
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	_ "github.com/millrace-storage/millrace/hardware" // for the runs in the lab's guest
)

var (
	chosen   = flag.String("cases", "", "run only the comparisons whose name matches this regular expression")
	rounds   = flag.Int("rounds", 9, "rounds of each comparison")
	duration = flag.Duration("time", 300*time.Millisecond, "length of one measurement")
	write    = flag.Bool("write", false, "put the results into docs/performance.md, and redraw its chart")
	address  = flag.String("address", "127.0.0.1", "the local address to serve on; a card's selects the ibverbs provider")
)

// figures is what one measurement found, by unit.
type figures map[string]float64

// Units that several files use.
const (
	perSecond = "/s"
	median    = "µs"
	tail      = "µs p99"
)

// contender is one side of a comparison.
type contender struct {
	name    string
	measure func() (figures, error)
}

// errAbsent marks a peer that is not installed. It is left out, with a message.
var errAbsent = errors.New("is absent")

// comparison is one row of the results.
type comparison struct {
	name  string // as in nvme-tcp/read
	title string
	unit  string   // the figure that is compared
	lower bool     // less is better
	also  []string // other figures to show
	goal  float64  // the least ratio that meets the target, or 0
	order int      // above 0 for one that leaves something running, and so comes last
	noisy bool     // takes five times the rounds
	ours  contender
	peers []contender // the best one counts
}

var (
	comparisons []comparison
	// roles are what this program does when it starts itself as a child, by first argument.
	roles = map[string]func(args []string) error{}
)

func register(c ...comparison) { comparisons = append(comparisons, c...) }

func main() {
	log.SetFlags(0)
	var err error
	if len(os.Args) > 1 && roles[os.Args[1]] != nil {
		err = roles[os.Args[1]](os.Args[2:])
	} else {
		flag.Parse()
		err = compareAll()
	}
	if err != nil {
		log.Fatal("bench: ", err)
	}
}

func compareAll() error {
	pattern, err := regexp.Compile(*chosen)
	if err != nil {
		return err
	}
	defer cleanUp()
	var rows []row
	var failures error
	fmt.Print(tableHeader)
	slices.SortStableFunc(comparisons, func(a, b comparison) int {
		return cmp.Or(a.order-b.order, strings.Compare(a.name, b.name))
	})
	for _, c := range comparisons {
		if !pattern.MatchString(c.name) {
			continue
		}
		r, err := c.run()
		switch {
		case errors.Is(err, errAbsent):
			log.Printf("%s: not compared: %v", c.name, err)
		case err != nil:
			failures = errors.Join(failures, fmt.Errorf("%s: %w", c.name, err))
		default:
			fmt.Println(r)
			rows = append(rows, r)
		}
	}
	if *write {
		failures = errors.Join(failures, publish(rows))
	}
	return failures
}

// series is a contender's figures, round by round.
type series struct {
	contender
	rounds []figures
}

func (s *series) median(unit string) float64 {
	var values []float64
	for _, f := range s.rounds {
		values = append(values, f[unit])
	}
	return middle(values)
}

func middle(values []float64) float64 {
	slices.Sort(values)
	return (values[len(values)/2] + values[(len(values)-1)/2]) / 2
}

func (c *comparison) run() (row, error) {
	all := []*series{{contender: c.ours}}
	for _, peer := range c.peers {
		all = append(all, &series{contender: peer})
	}
	count := *rounds
	if c.noisy {
		count *= 5
	}
	for range count {
		for i := 0; i < len(all); i++ {
			f, err := all[i].measure()
			switch {
			case errors.Is(err, errAbsent) && i > 0 && len(all) > 2:
				log.Printf("%s: %v", c.name, err)
				all = slices.Delete(all, i, i+1)
				i--
			case err != nil:
				return nil, fmt.Errorf("%s: %w", all[i].name, err)
			default:
				all[i].rounds = append(all[i].rounds, f)
			}
		}
	}
	ours, best := all[0], all[1]
	for _, peer := range all[2:] {
		if c.advantage(peer.median(c.unit), best.median(c.unit)) > 1 {
			best = peer
		}
	}
	var ratios []float64
	for i := range ours.rounds {
		ratios = append(ratios, c.advantage(ours.rounds[i][c.unit], best.rounds[i][c.unit]))
	}
	ratio, goal := middle(ratios), ""
	if c.goal > 0 {
		if goal = fmt.Sprintf("%g", c.goal); ratio < c.goal {
			goal += ", **short**"
		}
	}
	spread := fmt.Sprintf("**%.2f** (%.2f–%.2f)", ratio, slices.Min(ratios), slices.Max(ratios))
	return row{"`" + c.name + "`", c.title, c.describe(ours), best.name + ": " + c.describe(best), spread, goal}, nil
}

// advantage is above 1 where a is better than b.
func (c *comparison) advantage(a, b float64) float64 {
	if c.lower {
		return b / a
	}
	return a / b
}

func (c *comparison) describe(s *series) string {
	var parts []string
	for _, unit := range append([]string{c.unit}, c.also...) {
		parts = append(parts, quantity(s.median(unit), unit))
	}
	return strings.Join(parts, ", ")
}
