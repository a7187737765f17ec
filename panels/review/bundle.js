"use strict";(()=>{var Ie=Object.create;var xe=Object.defineProperty;var Be=Object.getOwnPropertyDescriptor;var Ae=Object.getOwnPropertyNames;var ze=Object.getPrototypeOf,$e=Object.prototype.hasOwnProperty;var je=(n,e)=>()=>{try{return e||n((e={exports:{}}).exports,e),e.exports}catch(t){throw e=0,t}};var Ke=(n,e,t,r)=>{if(e&&typeof e=="object"||typeof e=="function")for(let i of Ae(e))!$e.call(n,i)&&i!==t&&xe(n,i,{get:()=>e[i],enumerable:!(r=Be(e,i))||r.enumerable});return n};var G=(n,e,t)=>(t=n!=null?Ie(ze(n)):{},Ke(e||!n||!n.__esModule?xe(t,"default",{value:n,enumerable:!0}):t,n));var O=je((ot,ke)=>{ke.exports=window.React});var b=G(O());var d=G(O());var le="@dualmem/dualmem",ae=class extends Error{};async function N(n,e,t={}){let{dataset:r,...i}=n,o=await window.__fou__.getFetchFunction()("POST","/operators/execute/generator",{operator_uri:`${le}/review_desk`,dataset_name:r,params:{...i,call:e,arguments:t,stream:!0}}),a=o.body??o;if(a.error||!a.result)throw new Error(a.error_message||"The server sent no response");if(a.result.problem)throw new ae(a.result.problem);return a.result}var de=({id:n,sample_id:e,bounding_box:t})=>({id:n,sample_id:e,bounding_box:t});function oe(){let n=crypto.getRandomValues(new Uint8Array(12));return Array.from(n,e=>e.toString(16).padStart(2,"0")).join("")}var z=n=>n instanceof Error?n.message:String(n),re=n=>`${n.toLocaleString()} ${n===1?"box":"boxes"}`;var $=G(O());var Fe="dualmem.outbox.",Ue=1500,pe=class{constructor(e,t){this.connection=e;this.onChange=t}connection;onChange;failure="";isRejected=!1;sending=null;requestCount=0;get prefix(){return`${Fe}${JSON.stringify(this.connection.dataset)}.`}keys(){return Object.keys(localStorage).filter(e=>e.startsWith(this.prefix)).sort()}get size(){return this.keys().length}post(e,t){let r=`${Date.now()}.${String(this.requestCount++).padStart(6,"0")}.${this.connection.browser}`,i={desk:this.connection,call:e,parts:t};localStorage.setItem(this.prefix+r,JSON.stringify(i)),this.flush()}flush(){return this.sending??=this.send().finally(()=>{this.sending=null,this.onChange()}),this.sending}discardFirst(){localStorage.removeItem(this.keys()[0]??"")}async send(){for(let e=this.keys()[0];e;e=this.keys()[0]){try{let t=JSON.parse(localStorage.getItem(e)??"null");t&&await N(t.desk,t.call,t.parts),localStorage.removeItem(e)}catch(t){this.isRejected=t instanceof ae,this.failure=this.isRejected?z(t):"The server or its database does not respond.",this.onChange(),await new Promise(r=>setTimeout(r,Ue));continue}this.failure="",this.onChange()}this.failure=""}};var He=4e3,Oe=45e3,me=class{constructor(e,t){this.connection=e;this.rerender=t;this.outbox=new pe(e,t)}connection;rerender;page={tiles:[]};status=null;remaining={};message="";busy="";pageSize=26;drawn=[];outbox;prefetched=[];loading=null;skipRankingWait=()=>{};generation=0;heartbeat=0;decisions=new Map;undoStack=[];redoStack=[];open(){this.heartbeat=window.setInterval(()=>this.refreshStatus(),Oe),this.restart()}close(){clearInterval(this.heartbeat),this.generation++,N(this.connection,"page",{size:0}).catch(()=>{})}getVerdict(e){let t=this.decisions.get(e.id);return t===void 0?e.given:t}wasDrawnHere(e){return[...this.undoStack,...this.redoStack].some(t=>t.drawn.some(r=>r.id===e))}judge(e,t=[]){!e.length&&!t.length||(this.redoStack=[],this.message="",this.apply({id:"",page:this.page,verdicts:e,before:[],drawn:t}))}apply(e){e.id=oe(),e.before=e.verdicts.map(([o])=>this.getVerdict(o));let t=new Set(e.drawn.map(o=>o.replaces?.id)),i=e.verdicts.filter(([o])=>!t.has(o.id)).map(([o,a])=>({...de(o),...a}));this.outbox.post("save",{action:e.id,verdicts:i,drawn:e.drawn});for(let[o,a]of e.verdicts)this.decisions.set(o.id,a);this.drawn=[...this.drawn,...e.drawn],this.undoStack.push(e),this.rerender()}undo(){let e=this.undoStack.pop();if(!e)return this.undoStoredAction();let t=[...e.verdicts.map(([r])=>r.id),...e.drawn.map(r=>r.id)];this.outbox.post("undo",{action:e.id,ids:t});for(let[r,[i]]of e.verdicts.entries())this.decisions.set(i.id,e.before[r]??null);this.drawn=this.drawn.filter(r=>!e.drawn.includes(r)),this.redoStack.push(e),this.show(e.page,`Undid ${Se(e)}.`)}redo(){let e=this.redoStack.pop();if(!e)return this.showMessage("There is nothing to redo.");this.apply(e),this.show(e.page,`Redid ${Se(e)}.`)}undoStoredAction(){this.runTask("Undoing",async()=>{let{tiles:e,count:t}=await N(this.connection,"undo_latest");for(let r of e)this.decisions.delete(r.id);this.show({tiles:e,title:"Undone"},`Undid your last action, on ${re(t)}.`)})}show(e,t=""){let r=this.page.tiles.some(i=>!this.getVerdict(i));e!==this.page&&r&&!this.page.title&&this.prefetched.unshift(this.page),this.prefetched=this.prefetched.filter(i=>i!==e),this.page=e,this.showMessage(t)}showMessage(e){this.message=e,this.rerender()}finishPage(){if(this.busy)return;let e=this.page.tiles.filter(t=>!this.getVerdict(t));this.judge(e.map(t=>[t,t.likely])),this.page.more?this.page.more():this.showNextPage()}async showNextPage(){let e=this.generation;if(!this.prefetched.length){if(this.page={tiles:[]},this.busy="Loading the next boxes",this.rerender(),this.skipRankingWait(),await this.loading,this.prefetched.length||await this.prefetchPage(!0),e!==this.generation)return;this.busy=""}this.page=this.prefetched.shift()??{tiles:[]},this.rerender(),this.page.tiles.length&&!this.prefetched.length&&this.prefetchPage(!1)}prefetchPage(e){let t=this.generation,r=async()=>{await this.outbox.flush();let i=N(this.connection,"learn",{showing:this.page.tiles.length}).then(a=>Object.assign(this,{remaining:a.left??this.remaining})).catch(a=>this.showMessage(z(a))),o=new Promise(a=>{this.skipRankingWait=a,setTimeout(a,He)});await(e?i:Promise.race([i,o])),await this.fetchPage(t),i.then(()=>this.refreshStatus())};return this.loading=r().catch(i=>this.showMessage(z(i))),this.loading}async fetchPage(e){let t=[this.page,...this.prefetched].flatMap(o=>o.tiles);await this.outbox.flush();let i=(await N(this.connection,"page",{size:this.pageSize,showing:t.map(de)})).tiles.filter(o=>!this.decisions.get(o.id));e===this.generation&&i.length&&this.prefetched.push({tiles:i})}async refreshStatus(){await this.outbox.flush();try{this.status=await N(this.connection,"status"),this.rerender()}catch(e){this.showMessage(z(e))}}restart(){return this.runTask("Loading",async()=>{let e=++this.generation;this.prefetched=[],this.loading=null,this.page={tiles:[]},await this.fetchPage(e),this.page=this.prefetched.shift()??this.page,this.refreshStatus(),this.page.tiles.length&&this.prefetchPage(!1)})}runStep(e,t){this.runTask(t,async()=>{await this.loading,this.message=(await N(this.connection,"step",{name:e})).said,e==="accept"&&(this.undoStack.length=0),await this.restart()})}listReviewed(e,t=0){this.runTask("Loading",async()=>{let r=this.pageSize,{tiles:i,total:o}=await N(this.connection,"reviewed",{title:e,size:r,skip:t}),a=t+i.length,E=a<o?()=>this.listReviewed(e,a):void 0;for(let S of i)this.decisions.delete(S.id);this.show({tiles:i,more:E,title:`Reviewed as ${e}: ${Math.min(t+1,a)} to ${a} of ${o}`})})}search(e){this.runTask("Searching",async()=>{let{tiles:t}=await N(this.connection,"search",{size:this.pageSize,...e});this.show({tiles:t,title:`Unreviewed boxes most similar to ${"text"in e?e.text:"that box"}`})})}confirm(e){this.outbox.post("confirm",{sample_id:e}),this.status&&(this.status.images_to_check=this.status.images_to_check.filter(t=>t!==e)),this.showMessage("The image is confirmed, and finished.")}async runTask(e,t){this.busy=e,this.rerender();try{await this.outbox.flush(),await t()}catch(r){this.message=z(r)}this.busy="",this.rerender()}},he=({verdict:n,name:e})=>n==="novel"?e??"novel, no name":[n,e].filter(Boolean).join(": ");function Se(n){let e=n.drawn.length?n.drawn:n.verdicts.map(([,r])=>r),t=[...new Set(e.map(he))].join(", ");return`${n.drawn.length?"the drawing":"the verdict"} of ${re(e.length)} (${t})`}var ie=[..."abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"];function Ce(n,e,t){if(t==="ArrowLeft"||t==="ArrowRight")return e+(t==="ArrowLeft"?-1:1);let r=Array.from(n?.querySelectorAll(".dm-tile")??[],S=>S.getBoundingClientRect()),i=r[e];if(!i)return e;let o=t==="ArrowUp"?-1:1,a=r.map(({x:S,y:m})=>{let l=(m-i.y)*o;return l>1?100*l+Math.abs(S-i.x):1/0}),E=Math.min(...a);return E===1/0?e:a.indexOf(E)}function fe(n){let e=n?.querySelector(".dm-grid");if(!e||e.scrollHeight-e.scrollTop-e.clientHeight<2)return;let{top:t,bottom:r}=e.getBoundingClientRect();return Array.from(e.children).find(i=>{let o=i.getBoundingClientRect();return o.bottom>r+1&&o.top>t+1})}var qe=n=>n?.scrollIntoView({block:"nearest"});function Ee({session:n,tileSize:e,first:t,last:r,cursor:i,toggleVerdict:o,moveTo:a,selectGroup:E,open:S}){let{tiles:m}=n.page;return $.default.createElement("div",{className:"dm-grid",style:{gridTemplateColumns:`repeat(auto-fill, minmax(${e}px, 1fr))`}},m.map((l,c)=>{let x=n.getVerdict(l),w=x??l.likely,_=m.filter(V=>V.group===l.group);return $.default.createElement("div",{key:l.id,className:"dm-tile",ref:c===i?qe:void 0,"data-cy":"dualmem-tile","data-id":l.id,"data-image":l.sample_id,"data-box":l.bounding_box.join(),"data-verdict":w.verdict,"data-given":!!x,"data-selected":t<=c&&c<=r},$.default.createElement("span",{className:"dm-group"},_[0]===l&&$.default.createElement("button",{type:"button",tabIndex:-1,title:"Select this group",onClick:()=>E(l)},l.group," (",_.length,")")),$.default.createElement("button",{type:"button",tabIndex:-1,className:"dm-crop",onClick:V=>a(c,V.shiftKey),onDoubleClick:S},$.default.createElement("img",{src:l.picture,alt:`Box ${ie[c]}`,draggable:!1}),$.default.createElement("kbd",null,ie[c])),$.default.createElement("button",{type:"button",tabIndex:-1,className:"dm-caption",title:"Flip",onClick:()=>o(c)},$.default.createElement("span",{"data-cy":"dualmem-caption"},he(w)),$.default.createElement("small",null,x?"\u2713":l.chance===null?"":`${Math.round(100*l.chance)}%`)))}))}var W=G(O()),Ge=[["a to z","flip that box between its class and background"],["Enter","show the rest of the page; at its end, take the other boxes as captioned"],["Arrows, with Shift","move; select a range"],["Ctrl+A, ;","select this group; the next group"],["+ or =","accept, as the suggested class"],["1 to 9","accept, as that class"],["/","type a class. Tab completes it"],["- or Delete","background"],["0","a known object"],[".","right object, bad box"],["Space","the whole image: redraw the box, or draw a missed object"],[",","find similar boxes"],["Ctrl+Z, Ctrl+Y","undo; redo"],["Page Down","skip this page"],["[ and ]","smaller and larger crops. Small ones come 52 to a page"],["Escape","back to the queue"]],We=n=>n?.focus({preventScroll:!0});function Te({close:n}){return W.default.createElement("div",{className:"dm-dialog",role:"dialog","aria-label":"Keys"},W.default.createElement("dl",null,Ge.map(([e,t])=>W.default.createElement(W.default.Fragment,{key:e},W.default.createElement("dt",null,e),W.default.createElement("dd",null,t)))),W.default.createElement("button",{type:"button",ref:We,onClick:n,onKeyDown:e=>e.key.match(/^(Escape|\?)$/)&&n()},"Close"))}var M=G(O());var Je=n=>n?.focus();function ge({session:n,title:e,submitVerdict:t,close:r}){let[i,o]=(0,M.useState)(""),[a,E]=(0,M.useState)(-1),[S,m]=(0,M.useState)(null),l=i.trim().toLowerCase(),c=n.status?.own_names??[],x=(n.status?.names??[]).filter(g=>g.toLowerCase().includes(l)),w=S??x.slice(0,7),_=async(g,C=w[a])=>{let v=C??i.trim();if(v){if(!C&&!S&&!c.includes(v)){let J=N(n.connection,"similar_names",{name:v,names:c}),{names:I}=await J.catch(()=>({names:[]}));if(I.length)return m(I)}t(g,v),r(),n.refreshStatus()}};return M.default.createElement("div",{className:"dm-dialog",role:"dialog","aria-label":e},M.default.createElement("b",null,e),M.default.createElement("input",{placeholder:"Class name",ref:Je,value:i,onChange:g=>{o(g.target.value),E(-1),m(null)},onKeyDown:g=>{let C={Enter:()=>_(g.ctrlKey||g.metaKey?"known":"novel"),Escape:r,Tab:()=>o(w[Math.max(a,0)]??i),ArrowDown:()=>E(Math.min(a+1,w.length-1)),ArrowUp:()=>E(Math.max(a-1,-1))};g.stopPropagation(),!(g.nativeEvent.isComposing||!C[g.key])&&(g.preventDefault(),C[g.key]?.())}}),S&&M.default.createElement("p",null,"Is it one of these? Press Enter again to keep your name."),w.map((g,C)=>M.default.createElement("button",{type:"button",key:g,"data-selected":C===a,onClick:()=>_("novel",g)},g)),M.default.createElement("footer",null,M.default.createElement("button",{type:"button",onClick:()=>_("novel")},"Accept (Enter)"),M.default.createElement("button",{type:"button",onClick:()=>_("known")},"Known (Ctrl+Enter)"),M.default.createElement("button",{type:"button",onClick:r},"Cancel")))}var f=G(O());var Ye={rank:["Find more","Ranking"],sample:["Accept in bulk","Drawing a sample"],accept:["Accept the rest","Accepting"],complete:["Complete the classes","Searching the images"],check:["Check the set","Drawing a check"],promote:["Promote","Promoting"]};function se({session:n,name:e}){let[t,r]=Ye[e];return f.default.createElement("button",{type:"button",disabled:!!n.busy,onClick:()=>n.runStep(e,r)},t)}function Pe({session:n,operator:e,label:t}){let r=window.__foo__.usePromptOperatorInput();return f.default.createElement("button",{type:"button",onClick:()=>r(`${le}/${e}`,{key:n.connection.key},{callback:()=>n.restart()})},t)}function Ne({session:n}){let e=({name:t,count:r},i)=>{let o=n.remaining[t];return f.default.createElement("button",{type:"button",key:t,className:"dm-class",title:"List these",onClick:()=>n.listReviewed(t)},f.default.createElement("kbd",{style:{visibility:i&&i<10?"visible":"hidden"}},i??0),f.default.createElement("span",{className:"dm-grow"},t),f.default.createElement("span",null,r.toLocaleString()),i&&o!==void 0&&f.default.createElement("small",null,f.default.createElement("progress",{value:r,max:r+o})," about ",o.toLocaleString()," left"))};return f.default.createElement("aside",null,f.default.createElement("nav",{"data-cy":"dualmem-classes"},n.status?.classes.map((t,r)=>e(t,r+1)),n.status?.others.map(t=>e(t))),f.default.createElement(se,{session:n,name:"rank"}),f.default.createElement(se,{session:n,name:"sample"}),f.default.createElement(se,{session:n,name:"complete"}),f.default.createElement(se,{session:n,name:"check"}),f.default.createElement(se,{session:n,name:"promote"}),f.default.createElement(Pe,{session:n,operator:"export_training_set",label:"Export"}))}function _e({session:n,check:e}){let{status:t}=n;if(!t)return null;let r=t.images_to_check.length,i=()=>t.waiting?f.default.createElement("button",{type:"button",onClick:()=>n.restart()},"Look again"):r?f.default.createElement("button",{type:"button",onClick:e},"See the ",r," whole images (Enter)"):t.purpose==="audit"?f.default.createElement(Pe,{session:n,operator:"audit",label:"Calibrate, or draw more"}):f.default.createElement(se,{session:n,name:{"":"rank",bulk:"accept",complete:"check",check:"promote"}[t.purpose]}),o=t.queued?"This queue is done.":"The queue is empty.";return f.default.createElement("div",{className:"dm-centre"},f.default.createElement("p",null,t.waiting?"The rest of the queue was skipped, or is with other reviewers.":o),i())}var Me=G(O());function ce(n,e){let t=`dualmem.${n}`,[r,i]=(0,Me.useState)(()=>JSON.parse(localStorage.getItem(t)??"null")??e);return[r,a=>{localStorage.setItem(t,JSON.stringify(a)),i(a)}]}var p=G(O());var Ze=[0,0,1,1],Xe={ArrowLeft:[-1,0],ArrowRight:[1,0],ArrowUp:[0,-1],ArrowDown:[0,1]},F=n=>Math.max(0,Math.min(n,1));function be([n,e],[t,r]){return[Math.min(n,t),Math.min(e,r),Math.abs(t-n),Math.abs(r-e)]}function Qe([n,e,t,r]){let i=Math.max(t,r);return be([F(n-i),F(e-i)],[F(n+t+i),F(e+r+i)])}function we({session:n,sampleId:e,tile:t,isCheck:r,close:i}){let[o,a]=(0,p.useState)(null),[E,S]=(0,p.useState)(""),[m,l]=(0,p.useState)(null),[c,x]=(0,p.useState)(!1),[w,_]=(0,p.useState)(!1),V=(0,p.useRef)(null),j=(0,p.useRef)(null);(0,p.useEffect)(()=>{n.outbox.flush().then(()=>N(n.connection,"image",{sample_id:e})).then(a,T=>S(z(T)))},[n,e]),(0,p.useEffect)(()=>{c||j.current?.focus()},[c]);let g=(u,T)=>{if(!m)return;let k={id:oe(),sample_id:e,bounding_box:m.box,verdict:u,name:T};m.isNew||!t?n.judge([],[k]):(n.judge([[t,{verdict:"bad box",name:T}]],[{...k,replaces:de(t)}]),i()),l(null)},C=()=>{let u=t&&!m?.isNew&&(n.getVerdict(t)?.name??t.name);u?g("novel",u):x(!0)},v=()=>{let u=!r||n.status?.images_to_check.length===1;n.confirm(e),u&&i()},J=([u,T],k)=>{let L=m??(t&&{box:t.bounding_box,isNew:!1});if(!L)return;let[P,K,B,Y]=L.box,[q,Z]=[u*B/20,T*Y/20],te=k?[P,K]:[F(P+q),F(K+Z)];l({...L,box:be(te,[F(P+B+q),F(K+Y+Z)])})},I=u=>{let T=Xe[u.key],k=/^[1-9]$/.test(u.key)&&n.status?.classes[Number(u.key)-1]?.name,L={Escape:()=>m?l(null):i()," ":i,Enter:()=>m?C():r&&v(),"/":()=>x(!!m),n:()=>l({box:[.4,.4,.2,.2],isNew:!0}),z:()=>u.ctrlKey||u.metaKey?n.undo():_(!w)};if(T)J(T,u.shiftKey);else if(k)g("novel",k);else if(L[u.key])L[u.key]?.();else return;u.preventDefault()},ue=({width:u,height:T,picture:k,boxes:L})=>{let P=([y,D,X,U])=>({x:y*u,y:D*T,width:X*u,height:U*T}),K=P(w&&t?Qe(t.bounding_box):Ze),B=({clientX:y,clientY:D,currentTarget:X})=>{let{x:U,y:ne}=new DOMPoint(y,D).matrixTransform(X.getScreenCTM()?.inverse());return[F(U/u),F(ne/T)]},Y=y=>{y.currentTarget.setPointerCapture(y.pointerId),V.current=B(y)},q=y=>{let D=V.current&&be(V.current,B(y));D&&Math.min(D[2]*u,D[3]*T)>2&&l({box:D,isNew:y.shiftKey||!t})},Z=n.drawn.filter(y=>y.sample_id===e).map(y=>({...y,kind:"accepted"})),te=[...L.filter(({id:y})=>y!==t?.id&&!n.wasDrawnHere(y)),...Z];return p.default.createElement("svg",{"aria-label":"The whole image",viewBox:Object.values(K).join(" "),fontSize:K.height/36,onPointerDown:Y,onPointerMove:q,onPointerUp:()=>Object.assign(V,{current:null})},p.default.createElement("image",{href:k,width:u,height:T}),te.map(({id:y,kind:D,name:X,bounding_box:U})=>p.default.createElement("g",{key:y,"data-kind":D},p.default.createElement("rect",{...P(U)}),p.default.createElement("text",{x:P(U).x,y:P(U).y,dy:"1em"},X))),t&&p.default.createElement("rect",{"data-kind":"own",...P(t.bounding_box)}),m&&p.default.createElement("rect",{"data-kind":"draft",...P(m.box)}))},ee=t?"Drag to redraw the box, or use the arrows, with Shift to resize. Shift+drag or n: a missed object. z zooms.":"Draw each object of your classes that has no box. Then press Enter.";return p.default.createElement("div",{className:"dm-viewer",role:"dialog","aria-label":"Whole image",tabIndex:-1,ref:j,onKeyDown:I},p.default.createElement("header",null,p.default.createElement("b",null,o?.file),p.default.createElement("span",{className:"dm-grow"},m?"Enter keeps it, a digit or / gives its class, and Escape drops it.":ee),p.default.createElement("button",{type:"button",onClick:m?C:v},m?"Keep the box":"Nothing is missing"),p.default.createElement("button",{type:"button",onClick:i},"Close")),o?ue(o):p.default.createElement("p",{className:"dm-centre"},E||"Loading"),c&&p.default.createElement(ge,{session:n,title:"Class of the drawn box",submitVerdict:g,close:()=>x(!1)}))}var R={min:72,max:240,step:24,dense:100};function Le({dataset:n,run:e,reviewer:t,children:r}){let[,i]=(0,d.useReducer)(s=>s+1,0),[o]=(0,d.useState)(()=>new me({dataset:n,key:e,reviewer:t,browser:oe()},i)),[a,E]=ce("side",104),[S,m]=(0,d.useState)({page:o.page,anchor:0,cursor:0}),[l,c]=(0,d.useState)(""),x=(0,d.useRef)(null);o.pageSize=a<R.dense?ie.length:ie.length/2,(0,d.useEffect)(()=>{let s=()=>o.close();return o.open(),window.addEventListener("pagehide",s),()=>{window.removeEventListener("pagehide",s),s()}},[o]),(0,d.useEffect)(()=>{l||x.current?.focus()},[l]);let[w,_]=(0,d.useState)(!1),V=()=>_(!!fe(x.current));(0,d.useLayoutEffect)(V);let{page:j,status:g,outbox:C}=o,{tiles:v}=j,{anchor:J,cursor:I}=S.page===j?S:{anchor:0,cursor:0},[ue,ee]=[Math.min(J,I),Math.max(J,I)],u=v.slice(ue,ee+1),T=v.filter(s=>!o.getVerdict(s)),k=v[I],L=g?.images_to_check[0],P=(s,h=!1)=>{let A=Math.max(0,Math.min(s,v.length-1));m({page:j,anchor:h?J:A,cursor:A})},K=s=>{o.judge(u.map(h=>[h,s(h)])),P(ee+1)},B=(s,h=null)=>K(()=>({verdict:s,name:h})),Y=s=>{let h=v[s];if(!h)return;let A=o.getVerdict(h)?.verdict===h.opposite.verdict;o.judge([[h,A?h.likely:h.opposite]]),P(s)},q=s=>{let h=v.flatMap((A,Q)=>A.group===s?.group?[Q]:[]);m({page:j,anchor:h.at(-1)??0,cursor:h[0]??0})},Z=()=>{let s=fe(x.current);if(!s)return o.finishPage();s.scrollIntoView({block:"start"}),P(v.findIndex(h=>h.id===s.getAttribute("data-id")))},te=s=>E(Math.max(R.min,Math.min(a+s,R.max))),y=({key:s,shiftKey:h,ctrlKey:A,metaKey:Q,altKey:De})=>{if((A||Q)&&!De){let H=s.toLowerCase();return H==="y"||H==="z"&&h?()=>o.redo():H==="a"?()=>q(k):H==="z"?()=>o.undo():void 0}if(s.startsWith("Arrow"))return()=>P(Ce(x.current,I,s),h);if(/^[a-z]$/i.test(s))return()=>Y(ie.indexOf(h?s.toUpperCase():s.toLowerCase()));let ye=/^[1-9]$/.test(s)&&g?.classes[Number(s)-1]?.name;if(ye)return()=>B("novel",ye);let ve=()=>K(H=>({verdict:"novel",name:H.name}));return{Enter:()=>v.length||!L?Z():c("check"),"+":ve,"=":ve,"-":()=>B("background"),Delete:()=>B("background"),0:()=>B("known"),".":()=>K(H=>({verdict:"bad box",name:o.getVerdict(H)?.name??H.name})),"/":()=>c(k?"name":"")," ":()=>c(k?"image":""),",":()=>k&&o.search({like:k.id}),";":()=>q(v[ee+1]??v[0]),"[":()=>te(-R.step),"]":()=>te(R.step),"?":()=>c("help"),Escape:()=>j.title?o.showNextPage():P(I),PageDown:()=>o.showNextPage()}[s]},D=s=>{let h=s.target instanceof HTMLButtonElement&&["Enter"," "].includes(s.key),A=s.target instanceof HTMLInputElement||s.target instanceof HTMLSelectElement,Q=l||A||h?void 0:y(s);(Q||l||A)&&s.stopPropagation(),Q&&(s.preventDefault(),s.repeat&&s.key==="Enter"||Q())},X=s=>{s.key!=="Enter"||!s.currentTarget.value.trim()||(o.search({text:s.currentTarget.value.trim()}),x.current?.focus())},U=s=>{!l&&s.target instanceof Element&&s.target.closest("button")&&x.current?.focus()},ne=()=>c("");return d.default.createElement("div",{className:"dm-board",role:"application",tabIndex:-1,ref:x,onKeyDown:D,onClick:U},d.default.createElement("header",null,d.default.createElement("span",{"data-cy":"dualmem-saved",className:C.failure?"dm-failed":"dm-faint"},C.failure?`Not saved yet, trying again. ${C.failure}`:C.size?"Saving":"All saved"),C.failure&&C.isRejected&&d.default.createElement("button",{type:"button",onClick:()=>C.discardFirst()},"Discard that action"),d.default.createElement("span",{className:"dm-grow"}),d.default.createElement("input",{placeholder:"Search the queue",onKeyDown:X}),d.default.createElement("input",{type:"range","aria-label":"Size",min:R.min,max:R.max,value:a,onChange:s=>E(Number(s.target.value)),onPointerUp:()=>x.current?.focus()}),d.default.createElement("button",{type:"button",onClick:()=>o.undo()},"Undo"),d.default.createElement("button",{type:"button",onClick:()=>c("help")},"Keys (?)"),r),d.default.createElement(Ne,{session:o}),d.default.createElement("main",{onScrollCapture:V},d.default.createElement("p",{className:"dm-said","data-cy":"dualmem-said",role:"status"},[o.busy&&`${o.busy}\u2026`,o.message,j.title,g?.instruction].filter(Boolean).join(" ")||"A box's letter flips it between object and background, and / renames it. Then Enter."),d.default.createElement(Ee,{session:o,tileSize:a,first:ue,last:ee,cursor:I,toggleVerdict:Y,moveTo:P,selectGroup:q,open:()=>c("image")}),v.length>0&&d.default.createElement("button",{type:"button",className:"dm-main",onClick:Z},w?"Show the rest of the page":`Take ${re(T.length)} as captioned, and go on`," ","(Enter)"),!v.length&&!o.busy&&d.default.createElement(_e,{session:o,check:()=>c("check")})),l==="help"&&d.default.createElement(Te,{close:ne}),l==="name"&&d.default.createElement(ge,{session:o,title:`Class of ${re(u.length)}`,submitVerdict:B,close:ne}),l==="image"&&k&&d.default.createElement(we,{key:k.id,session:o,sampleId:k.sample_id,tile:k,close:ne}),l==="check"&&L&&d.default.createElement(we,{key:L,session:o,sampleId:L,close:ne,isCheck:!0}))}var Ve=`.dm-review {
  --line: var(--fo-palette-divider);
  --accent: var(--fo-palette-primary-plainColor);
  --good: #2e9e5b;
  height: 100%;
  color: var(--fo-palette-text-primary);
  font-size: 13px;
}
.dm-review :is(button, input, select) {
  font: inherit;
  color: inherit;
  background: var(--fo-palette-background-level1);
  border: 1px solid var(--line);
  border-radius: 4px;
  padding: 3px 8px;
  accent-color: var(--accent);
}
.dm-review button {
  cursor: pointer;
}
.dm-review button:disabled {
  opacity: 0.5;
  cursor: wait;
}
.dm-review input[type="range"] {
  width: 80px;
  padding: 0;
}
.dm-review kbd {
  font: bold 13px / 18px monospace;
  min-width: 18px;
  text-align: center;
  border-radius: 3px;
  background: #000c;
  color: #fff;
}
.dm-review header {
  grid-column: 1 / -1;
  display: flex;
  gap: 6px;
  align-items: center;
  padding: 6px 8px;
}
.dm-board {
  position: relative;
  height: 100%;
  display: grid;
  grid-template: auto minmax(0, 1fr) / 164px minmax(0, 1fr);
  outline: none;
}
.dm-board > :is(aside, main) {
  display: flex;
  flex-direction: column;
  gap: 4px;
  padding: 0 8px 8px;
}
.dm-board nav {
  flex: 1;
  overflow-y: auto;
}
.dm-grow {
  flex: 1;
  min-width: 0;
  overflow-wrap: anywhere;
}
.dm-faint {
  color: var(--fo-palette-text-secondary);
}
.dm-failed {
  background: #b3261e;
  color: #fff;
  padding: 3px 8px;
  border-radius: 4px;
}
.dm-said {
  margin: 0;
  min-height: 18px;
}
.dm-centre {
  margin: auto;
  padding: 48px 16px;
  text-align: center;
}
.dm-centre > * {
  margin: 4px;
}
.dm-review button.dm-main {
  border-color: var(--accent);
}
.dm-review button.dm-class {
  display: flex;
  flex-wrap: wrap;
  gap: 0 6px;
  width: 100%;
  padding: 2px 0;
  border: 0;
  background: none;
  text-align: left;
}
.dm-class small {
  width: 100%;
  color: var(--fo-palette-text-secondary);
}
.dm-class progress {
  width: 56px;
  height: 8px;
}
.dm-grid {
  display: grid;
  gap: 0 5px;
  align-content: start;
  overflow-y: auto;
  padding: 0 3px;
}
.dm-grid:not(:empty) {
  flex: 1;
}
.dm-review .dm-tile button {
  display: flex;
  width: 100%;
  padding: 0;
  border: 0;
  border-radius: 0;
  background: none;
  position: relative;
}
.dm-group {
  display: block;
  height: 18px;
  font-weight: bold;
  white-space: nowrap;
  overflow: hidden;
}
.dm-crop img {
  width: 100%;
  aspect-ratio: 1;
}
.dm-crop kbd {
  position: absolute;
  top: 2px;
  left: 2px;
}
.dm-review .dm-tile .dm-caption {
  justify-content: space-between;
  align-items: center;
  padding: 0 4px;
  white-space: nowrap;
  border-bottom: 3px solid var(--good);
}
.dm-caption span {
  overflow: hidden;
  text-overflow: ellipsis;
}
.dm-tile[data-verdict="background"] {
  --good: #767676;
}
.dm-tile[data-verdict="known"] {
  --good: #3574c4;
}
.dm-tile[data-verdict="bad box"] {
  --good: #a8680a;
}
.dm-tile[data-verdict="background"][data-given="true"] img {
  opacity: 0.35;
}
.dm-review .dm-tile[data-given="true"] .dm-caption {
  background: var(--good);
  color: #fff;
}
.dm-tile[data-selected="true"] .dm-crop,
.dm-dialog [data-selected="true"] {
  outline: 3px solid var(--fo-palette-text-secondary);
}
.dm-board:focus-within .dm-tile[data-selected="true"] .dm-crop {
  outline-color: var(--accent);
}
.dm-dialog {
  position: absolute;
  top: 44px;
  left: 50%;
  transform: translateX(-50%);
  width: min(480px, 90%);
  max-height: 85%;
  overflow-y: auto;
  display: grid;
  gap: 5px;
  padding: 12px;
  background: var(--fo-palette-background-level2);
  border: 1px solid var(--line);
  border-radius: 6px;
  box-shadow: 0 6px 24px #0008;
}
.dm-review .dm-dialog > button {
  text-align: left;
}
.dm-dialog footer {
  display: flex;
  gap: 6px;
}
.dm-dialog dl {
  display: grid;
  grid-template-columns: auto 1fr;
  gap: 3px 12px;
  margin: 0;
}
.dm-dialog dt {
  font-weight: bold;
}
.dm-dialog dd {
  margin: 0;
}
.dm-viewer {
  position: absolute;
  inset: 0;
  display: grid;
  grid-template-rows: auto minmax(0, 1fr);
  background: var(--fo-palette-background-level2);
  outline: none;
}
.dm-viewer svg {
  width: 100%;
  height: 100%;
  cursor: crosshair;
  touch-action: none;
  user-select: none;
  color: #5aa2ff;
}
.dm-viewer rect {
  fill: none;
  stroke: currentColor;
  stroke-width: 1.5;
  vector-effect: non-scaling-stroke;
}
.dm-viewer text {
  fill: currentColor;
  stroke: #000;
  stroke-width: 0.15em;
  paint-order: stroke;
}
.dm-viewer [data-kind="accepted"] {
  color: #4be08a;
}
.dm-viewer [data-kind="own"] {
  color: #ff6d04;
  stroke-width: 3;
}
.dm-viewer [data-kind="draft"] {
  color: #ffe600;
  stroke-width: 3;
  stroke-dasharray: 6 3;
}
.dm-board > header > :not(.dm-failed) {
  white-space: nowrap;
}
`;function et(){let n=window.__fos__.useCurrentDatasetName(),e=window.__foo__.usePromptOperatorInput(),[t,r]=ce("reviewer",""),[i,o]=ce("run","dualmem"),[a,E]=(0,b.useState)(null),[S,m]=(0,b.useState)(""),l=(0,b.useCallback)(()=>{N({dataset:n},"runs").then(w=>E(w.runs),w=>m(z(w)))},[n]);(0,b.useEffect)(l,[l]);let c=a?.includes(i)?i:a?.[0];return b.default.createElement("div",{className:"dm-review","data-cy":"dualmem-review"},b.default.createElement("style",null,Ve),t?a?c?b.default.createElement(Le,{key:[n,c,t].join("/"),dataset:n,run:c,reviewer:t},a.length>1&&b.default.createElement("select",{"aria-label":"Run",value:c,onChange:w=>o(w.target.value)},a.map(w=>b.default.createElement("option",{key:w},w))),b.default.createElement("button",{type:"button",title:"Change the reviewer",onClick:()=>r("")},t)):b.default.createElement("div",{className:"dm-centre"},b.default.createElement("p",null,"There is nothing to review yet."),b.default.createElement("button",{type:"button",onClick:()=>e(`${le}/discover`,{},{callback:l})},"Discover objects"),b.default.createElement("button",{type:"button",onClick:l},"Look again")):b.default.createElement("p",{className:"dm-centre"},S||"Loading"):b.default.createElement("form",{className:"dm-centre",onSubmit:_=>{_.preventDefault(),r(String(new FormData(_.currentTarget).get("name")).trim())}},b.default.createElement("p",null,"Who is reviewing? Each review decision stores this name, and this browser keeps it."),b.default.createElement("input",{name:"name",placeholder:"Your name",required:!0,ref:_=>_?.focus()}),b.default.createElement("button",{type:"submit"},"Start")))}window.__fop__.registerComponent({name:"dualmem_review",label:"Review",component:et,type:window.__fop__.PluginComponentType.Panel,activator:()=>!0,panelOptions:{surfaces:"grid"}});})();
