#include "textflag.h"

// C keeps BX. Go runs its signal handlers on a stack of their own, and preempts neither assembly nor C.
TEXT ·callOnStack(SB), NOSPLIT, $0-44
	MOVQ top+0(FP), CX
	MOVQ f+8(FP), AX
	MOVQ a+16(FP), DI
	MOVQ b+24(FP), SI
	MOVQ c+32(FP), DX
	MOVQ SP, BX
	MOVQ CX, SP
	CALL AX
	MOVQ BX, SP
	MOVL AX, ret+40(FP)
	RET
